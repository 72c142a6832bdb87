"""The tables that `streamcopy bench` prints."""

import pytest

from contenders import each_of, peers
from streamcopy._tools.bench import headline, in_a_program


@pytest.mark.headline
@each_of(headline(peers()[0]))
def test_headline(workload, race):
    race(workload)


@each_of(in_a_program(peers()[0]))
def test_in_a_program(workload, race):
    race(workload)
