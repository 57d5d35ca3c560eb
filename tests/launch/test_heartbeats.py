import pytest

from kfvision.launch.heartbeat import ENDED, Failure, HangDetector, Heartbeat, cause_of_failure
from kfvision.training.activity import BACKWARD, STARTING, WAITING

LOST_PEER = Failure("lost a peer", may_pass=True, lost_peer=True)


def seconds_until_hung(phases, beats=lambda second: 0):
    detector = HangDetector(len(phases), timeout_s=10)
    for second in range(1000):
        heartbeats = [Heartbeat(rank, 0, second, phase, beats(second)) for rank, phase in enumerate(phases)]
        if failure := detector.check(heartbeats, 1):
            return second, failure.message
    return None


@pytest.mark.parametrize(
    ("phases", "seconds", "named"),
    [
        ([WAITING, "loading data", WAITING], 10, "Worker 1 hung while loading data"),
        ([WAITING, BACKWARD], 10, "Worker 1 hung while in the backward pass"),
        ([BACKWARD], 10, "Worker 0 hung"),
        ([BACKWARD, BACKWARD], 10, "the network or a device"),
        ([STARTING, WAITING], 300, "Worker 0 hung while starting"),
    ],
)
def test_a_hang_is_found_in_its_time_and_put_down_to_the_worker_that_waits_for_no_other(phases, seconds, named):
    found_at, message = seconds_until_hung(phases)
    assert found_at == seconds and named in message


def test_a_worker_that_froze_as_it_started_is_not_given_the_time_for_starting():
    detector = HangDetector(2, timeout_s=10)
    seen = [detector.check([Heartbeat(0, 0, n, WAITING, 1), Heartbeat(1, 0, 0, STARTING, 0)], 1) for n in range(11)]
    assert not any(seen[:10]) and "Worker 1 stopped answering" in seen[10].message


def test_slow_progress_and_a_sleeping_launcher_are_no_hang():
    assert seconds_until_hung([WAITING, "validating"], beats=lambda second: second // 9) is None
    detector, heartbeats = HangDetector(1, timeout_s=10), [Heartbeat(0, 0, 0, WAITING, 0)]
    assert detector.check(heartbeats, 1) is None and detector.check(heartbeats, 3600) is None


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([(5, BACKWARD, LOST_PEER), (4, BACKWARD, None)], "Worker 1 died"),
        ([(5, BACKWARD, LOST_PEER), (35, BACKWARD, None)], "lost a peer"),
        ([(4, STARTING, None), (5, STARTING, Failure("bad input", 2))], "bad input"),
        ([(4, WAITING, LOST_PEER), (5, "dead", Failure("killed", may_pass=True))], "killed"),
        ([(4, ENDED, None)], "Worker 1 died"),
    ],
)
def test_the_cause_is_the_first_failure_and_not_what_followed_from_it(ends, expected):
    heartbeats = [Heartbeat(rank, 0, at, phase, 0, failure) for rank, (at, phase, failure) in enumerate(ends)]
    assert expected in cause_of_failure(heartbeats, workers=2).message
