import support
import torch


def test_a_size_may_be_a_quotient_by_a_negative_number():
    def program(x):
        n = x.shape[0]
        return torch.arange(n, -3, -2), torch.arange(n - 1, -1, -1), x + n // -4, x + n % -4

    for n in (6, 9):
        support.check(program, torch.arange(n), dynamic=True, exact=True)
