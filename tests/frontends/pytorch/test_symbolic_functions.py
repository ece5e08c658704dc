import pytest

torch = pytest.importorskip("torch")
from frontends.pytorch.eager.watching import Watch  # noqa: E402


def scaled(x):
    return x * x.max().item()


def as_operator(g, x):
    return g.op("my::Scaled", x)


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return scaled(x)


class Inheriting(Plain):
    symbolic = staticmethod(as_operator)


class Decorated(torch.autograd.Function):
    symbolic = staticmethod(as_operator)

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context, x):
        return scaled(x)


class DecoratedPlain(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context, x):
        return scaled(x)


class WithoutContext(torch.autograd.Function):
    symbolic = staticmethod(as_operator)

    @staticmethod
    def forward(x):
        return scaled(x)

    @staticmethod
    def setup_context(context, inputs, output):
        pass


def defined_as_it_runs(x):
    class Local(torch.autograd.Function):
        symbolic = staticmethod(as_operator)

        @staticmethod
        def forward(context, x):
            return scaled(x)

    return Local.apply(x)


@pytest.mark.parametrize(
    ("call", "is_replaced"),
    [
        (scaled, False),
        (Plain.apply, False),
        (DecoratedPlain.apply, False),
        (Inheriting.apply, True),
        (Decorated.apply, True),
        (WithoutContext.apply, True),
        (defined_as_it_runs, True),
    ],
)
def test_only_a_symbolic_excuses_a_read_of_values(call, is_replaced):
    x = torch.ones(3)
    with Watch([x]) as watch:
        call(x + 1)
    assert watch.has_symbolic == is_replaced
    assert len(watch.reads) == (not is_replaced)
