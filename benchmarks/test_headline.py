"""The table that `streamcopy bench` prints."""

from contenders import each_of, peers
from streamcopy._bench import headline


@each_of(headline(peers()[0]))
def test_headline(workload, race):
    race(workload)
