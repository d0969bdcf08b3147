"""ONNX's own test cases, for the operators that the manual names, on a server."""

import collections
import re
from fnmatch import fnmatchcase

import pytest

import onnx_backend
import reflexd

# Every other case must be right. Any of these may become right, but never wrong.
MAY_BE_REFUSED = """
*FLOAT8* *FLOAT4* *quantizelinear_e[45]m* *quantizelinear_float4* equal_string*
identity_sequence identity_opt if_seq loop13_seq sequence_map_* sequence_insert_at_*
split_to_sequence_* not_?d scan_sum training_dropout training_dropout_mask
training_dropout_default* batchnorm_*_training_mode affine_grid_* *pack_uint32_axis_*

cast*_FLOAT_to_*FLOAT16* cast*_FLOAT*_to_DOUBLE* cast*_*FLOAT16_to_FLOAT*
cast*_DOUBLE_to_FLOAT* mod_float_edge_cases_* logsoftmax_tied_maxima*
reduce_log_sum*_empty_set* reduce_m??_empty_set attention_*_bias_?d_mask_causal*

gemm_linear_empty_* groupedmatmul_transB_empty_* groupedmatmul_zero_*
causal_conv_with_state_dilated_d2_l0_k3_* causal_conv_with_state_dilated_d3_l2_k1_*
causal_conv_with_state_kernel_size_one_* linear_attention_*_length_0_* *pack_empty_*
constantofshape_int_shape_zero logsoftmax_empty_input* constant_pad_to_empty tri?_zero
reduce_sum_empty_set_non_reduced_axis_zero reshape_allowzero_reordered
shape_clip_end_negative shape_start_greater_than_end slice_start_out_of_bounds
split_zero_size_splits_*

*pool_3d_* maxpool_with_argmax_* convtranspose_3d convtranspose_*_shape
convtranspose_autopad_same resize_*cubic* resize_*antialias* resize_*_not_*
resize_tf_crop_* resize_*_symmetric einsum_batch_diagonal scatter*_mean*
constant_pad_negative_pads nllloss_NCd1d2d3d4d5_*
"""

CASES_IN_A_MODEL = 20


def may_be_refused(case):
    return any(
        fnmatchcase(case.name, f"test_{each}") for each in MAY_BE_REFUSED.split()
    )


@pytest.fixture(scope="module")
def cases():
    return list(onnx_backend.cases())


def failures_of(client, group, folded):
    """The exception of each case that has one, by its name."""
    try:
        onnx_backend.run_together(client, group, folded)
    except (reflexd.Error, AssertionError) as error:
        alone = {}
        for case in group if len(group) > 1 else []:
            alone |= failures_of(client, [case], folded)
        return alone or {case.name: error for case in group}
    return {}


@pytest.mark.parametrize("folded", [False, True], ids=["as_requests", "as_constants"])
def test_the_cases_are_right(client, cases, folded):
    served = [case for case in cases if not may_be_refused(case)]
    assert len(served) > 1350
    by_opset = collections.defaultdict(list)
    for case in served:
        # Among other nodes, a recurrent one would be a policy that lost its state.
        alone = case.model.graph.node[0].op_type in ("RNN", "GRU", "LSTM")
        by_opset[case.name if alone else str(case.model.opset_import)].append(case)
    failures = {}
    for alike in by_opset.values():
        for first in range(0, len(alike), CASES_IN_A_MODEL):
            group = alike[first : first + CASES_IN_A_MODEL]
            failures |= failures_of(client, group, folded)
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())


def test_the_rest_are_right_or_refused_for_a_reason_in_the_manual(client, cases):
    reasons = [
        words
        for row in onnx_backend.table("Refusals")
        for words in re.findall(r"`(.+?)`", row[0])
    ]
    refusals = (reflexd.InvalidArgumentError, reflexd.OutOfRangeError)
    unexplained = [
        f"{name}: {why}"
        for case in filter(may_be_refused, cases)
        for name, why in failures_of(client, [case], folded=False).items()
        if not isinstance(why, refusals) or not any(r in str(why) for r in reasons)
    ]
    assert not unexplained, "\n".join(unexplained)
