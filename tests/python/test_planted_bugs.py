"""The search for planted bugs takes too long for every change, but their places have to stay in step with the code."""

from planted_bugs import BUGS, planted


def test_every_bug_can_be_planted() -> None:
    for bug in BUGS:
        assert f'"{bug.name}"'.encode() in planted(bug.path)
