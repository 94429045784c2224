import pytest
import torch

from timeflow.numerics.threads import in_threads
from timeflow.numerics.torch_threads import one_thread


@pytest.fixture
def three_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


def counts_in_new_threads():
    return in_threads(lambda _: torch.get_num_threads(), range(2))


@pytest.mark.usefixtures("three_threads")
def test_the_number_of_threads_comes_back_after_nesting_other_threads_and_errors():
    with one_thread():
        with one_thread():
            assert counts_in_new_threads() == [1, 1]
        assert torch.get_num_threads() == 1
    assert in_threads(one_thread()(lambda _: torch.get_num_threads()), range(50)) == [1] * 50
    with pytest.raises(ZeroDivisionError):
        one_thread()(divmod)(1, 0)
    assert [torch.get_num_threads(), *counts_in_new_threads()] == [3, 3, 3]
