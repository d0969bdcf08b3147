"""The first moments of `./dev soak`."""

from harness import wait_for
from soak import FLAGS, Soak


def test_everything_at_once_gives_no_error_and_no_wrong_action(serve, unix_socket):
    server = serve(*FLAGS, f"--unix-socket={unix_socket}")
    soak = Soak(server)
    with soak.running() as check:

        def all_have_repeated():
            check()
            return all(soak.turns[name] >= 2 for name in soak.names - {"pings"})

        wait_for("every activity to repeat", all_have_repeated, timeout=300)
    assert not [event for event in server.events() if event["level"] == "error"]
