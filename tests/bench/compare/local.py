"""A robot on the server's own computer, beside ONNX Runtime in the robot's process."""

from compare import servers
from compare.manual import in_turns, middle, number, ratio, table, target, times

# The client, the policy, the robots in a step, and the target as a ratio.
CASES = [
    ("C++", "quadrotor", 1, 1),
    ("C++", "legged", 1, 1),
    ("C++", "recurrent_legged", 1, 1),
    ("Python", "quadrotor", 1, None),
    ("Python", "legged", 1, 1.5),
    ("Python", "quadrotor", 1024, 1),
]
PACED = [("C++", "quadrotor"), ("C++", "legged"), ("Python", "legged")]
RAPTOR_MICROSECONDS = 3


def side_by_side(client, policy, rounds, **options):
    with servers.local_reflexd(policy) as server:

        def ours():
            cpu = server.cpu_seconds()
            report = server.robot(client, **options)
            assert report["shared_memory"] and not report["missed"], report
            stepping = options.get("warmup", 0.1) + options.get("seconds", 0.4)
            return report | {"server_cpu": (server.cpu_seconds() - cpu) / stepping}

        onnx = str(servers.EXPORTS / f"{policy}.onnx")
        taken = in_turns(
            rounds, ours=ours, peer=lambda: server.robot(client, onnx=onnx, **options)
        )
    return taken["ours"], taken["peer"]


def back_to_back():
    rows = []
    for client, policy, robots, wanted in CASES:
        ours, peer = side_by_side(client, policy, 7, rows=robots)
        share = ratio(ours, peer, "mean")
        verdict = target(f"{wanted}×", share <= wanted) if wanted else ""
        if (client, policy) == ("C++", "quadrotor"):
            met = middle(ours, "mean") <= RAPTOR_MICROSECONDS
            verdict += "; " + target(f"{RAPTOR_MICROSECONDS} µs", met)
        title = servers.TITLES[policy] + (f", {robots:,} robots" if robots > 1 else "")
        figures = [middle(ours, "mean"), middle(ours, "p99"), middle(peer, "mean")]
        rows.append([client, title, *map(number, figures), times(share), verdict])
    header = ["Client", "Policy", "Mean step, µs", "p99, µs", "ONNX Runtime's mean, µs"]
    return table([*header, "Ratio", "Target"], rows)


def paced():
    rows = []
    for client, policy in PACED:
        for hz, seconds in (1000, 1), (50, 4):
            ours, peer = side_by_side(
                client, policy, 3, hz=hz, warmup=0.3, seconds=seconds
            )
            latencies = [
                " / ".join(number(middle(side, key)) for key in ("p50", "p99"))
                for side in (ours, peer)
            ]
            costs = middle(ours, "cpu"), middle(ours, "server_cpu"), middle(peer, "cpu")
            cpu = "{:.1%} + {:.1%}, and {:.1%}".format(*costs)
            rows.append([client, servers.TITLES[policy], f"{hz:,}", *latencies, cpu])
    header = ["Client", "Policy", "Hz", "p50 / p99, µs", "ONNX Runtime's"]
    header.append("Of a core: client + server, and ONNX Runtime")
    return table(header, rows)


def measure():
    return {"local": back_to_back(), "paced": paced()}
