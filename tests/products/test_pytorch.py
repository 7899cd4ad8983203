"""Tensors as operands and results, and the derivatives of operators' products."""

import threading

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_is_product, random_matrix, silent
from scipy.sparse.linalg import aslinearoperator

import gpucode
from gpucode.arrays import operands
from gpucode.compute.arrays import address

torch = pytest.importorskip("torch")
assert_close, forward_ad = torch.testing.assert_close, torch.autograd.forward_ad

CUDA = [pytest.mark.gpu, pytest.mark.card("PyTorch does not use CuPy")]
CUDA_PLACES = [
    pytest.param(("cuda", "gpu"), marks=CUDA, id="cuda"),
    pytest.param(("cuda", "cpu"), marks=CUDA, id="cuda-with-cpu-workers"),
]
W = random_matrix((5, 4))
METHODS = {
    "op @ t": (lambda op, t: op @ t, lambda m, t: m @ t, (2, 4, 1)),
    "t @ op": (lambda op, t: t @ op, lambda m, t: t @ m, (2, 1, 5)),
    "dot": (lambda op, t: op.dot(t), lambda m, t: m @ t, (4,)),
    "matvec": (lambda op, t: op.matvec(t), lambda m, t: m @ t, (4,)),
    "matmat": (lambda op, t: op.matmat(t), lambda m, t: m @ t, (4, 2)),
    "rmatvec": (lambda op, t: op.rmatvec(t), lambda m, t: m.mH @ t, (5,)),
    "rmatmat": (lambda op, t: op.rmatmat(t), lambda m, t: m.mH @ t, (5, 2)),
}
DERIVED = {
    "T": lambda op: op.T,
    "H": lambda op: op.H,
    "conjugate": lambda op: op.H.T,
    "scaled": lambda op: (1 + 2j) * op,
    "summed": lambda op: (op * 3j - op / 2).T,
    "multiplied": lambda op: op.T @ op,
    "powered": lambda op: (op.T @ op) ** 2 / 9,
    "identity": lambda op: (op.T @ op) ** 0,
    "with another": lambda op: op @ aslinearoperator(np.tri(4) * 1j),
}


@pytest.fixture(params=[pytest.param(("cpu", "cpu"), id="cpu"), *CUDA_PLACES])
def places(request):
    """Of the tensors, and of the workers."""
    if request.param[0] == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch cannot use the card")
    return request.param


@pytest.fixture
def cluster(places):
    with gpucode.Cluster(workers=4, device=places[1]) as cluster:
        yield cluster


@pytest.fixture
def tensor(places):
    """Makes one from an array, or a random one from a shape."""

    def make(given, dtype="f8"):
        array = random_matrix(given, dtype, seed=1) if isinstance(given, tuple) else given
        return torch.tensor(np.asarray(array), device=places[0])

    return make


def value_and_gradient(function, t):
    t = t.detach().requires_grad_()
    value = function(t)
    return value, torch.autograd.grad(value.abs().square().sum(), t)[0]


def assert_same_with_gradient(ours, theirs, t, **tolerances):
    assert_close(value_and_gradient(ours, t), value_and_gradient(theirs, t), **tolerances)


def test_tensors_come_back_as_tensors(cluster, tensor):
    A, B = random_matrix((300, 200)), random_matrix((200, 400), seed=1)
    left, right = tensor(A), tensor(B)
    assert address(operands.accept(left, "A")) == left.data_ptr()
    cluster.stragglers = silent(4, 1)
    op, out = cluster.operator(left), left.new_empty(300, 400)
    assert cluster.matmul(left, right, out=out) is out
    results = [cluster.matmul(left, right), op @ right, (right.T @ op.T).T, out]
    for result in (*results, op.submit(right).result(), cluster.matmul(left, B)):
        assert result.device == left.device
        assert_is_product(result.cpu().numpy(), A, B)
    assert_close(cluster.matmul(left[0], right[:, 0]), left[0] @ right[:, 0])


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("matrix_dtype", ["f8", "c16"])
def test_gradcheck_to_second_order(cluster, tensor, matrix_dtype, dtype):
    op = cluster.operator(random_matrix((3, 2), matrix_dtype))
    for function, shape in ((op.dot, (2,)), (lambda t: t @ op, (2, 1, 3))):
        t = tensor(shape, dtype).requires_grad_()
        # The last bits depend on who was late.
        options = {"nondet_tol": 1e-10, "fast_mode": len(shape) > 1}
        assert torch.autograd.gradcheck(function, t, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(function, t, check_fwd_over_rev=True, **options)


def test_every_method_is_differentiable(cluster, tensor):
    matrix = tensor((5, 4), "c16")
    op = cluster.operator(matrix)
    for ours, theirs, shape in METHODS.values():
        assert_same_with_gradient(
            lambda t, f=ours: f(op, t), lambda t, f=theirs: f(matrix, t), tensor(shape, "c16")
        )


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_every_derived_operator_is_differentiable(cluster, tensor, dtype):
    A = random_matrix((5, 4), "c16")
    op = cluster.operator(A)
    for derive in DERIVED.values():
        ours = derive(op)
        rows, columns = ours.shape
        matrix = tensor(derive(aslinearoperator(A)) @ np.eye(columns, dtype=complex))
        assert_same_with_gradient(
            lambda t, ours=ours: (ours @ t).cdouble(),
            lambda t, m=matrix: m @ t.cdouble(),
            tensor((2, columns, 3), dtype),
        )
        assert_same_with_gradient(
            lambda t, ours=ours: (t @ ours).cdouble(),
            lambda t, m=matrix: t.cdouble() @ m,
            tensor((3, rows), dtype),
        )


def test_a_sparse_operator_with_a_silent_worker(cluster, tensor):
    A = scipy.sparse.random_array((60, 40), density=0.2, rng=0)
    op, cluster.stragglers = cluster.operator(A), silent(4, 2)
    assert_same_with_gradient(op.dot, tensor(A.toarray()).matmul, tensor((2, 40, 3)))


def test_a_single_tensor_gets_a_single_gradient_from_a_double_operator(cluster, tensor):
    op, t = cluster.operator(W), tensor((4, 2), "f4")
    assert_same_with_gradient(op.dot, lambda t: tensor(W) @ t.double(), t)


@pytest.mark.parametrize("batch", [(), (1,), (4,), (2, 3), (0,), (2, 0)], ids=str)
def test_batches_are_those_of_torch_matmul_in_one_round(cluster, tensor, batch):
    op, matrix = cluster.operator(W), tensor(W)
    for k in (0, 1, 4, 5):
        for function, shape in ((lambda m, t: m @ t, (4, k)), (lambda m, t: t @ m, (k, 5))):
            t, before = tensor((*batch, *shape)), cluster.history.products
            got = value_and_gradient(lambda t, f=function: f(op, t), t)
            assert cluster.history.products == before + 2
            assert got[0].is_contiguous()
            assert_close(got, value_and_gradient(lambda t, f=function: f(matrix, t), t))


def test_wrong_shapes_are_told_what_is_accepted(cluster, tensor):
    op = cluster.operator(W)
    for shape in [(), (5,), (2, 4), (4, 5, 4)]:
        with pytest.raises(ValueError, match=r"takes \(4,\) or \(\.\.\., 4, k\)"):
            op @ tensor(shape)
    with pytest.raises(ValueError, match=r"x is \(5, 4\).*\(5,\) or \(\.\.\., k, 5\)"):
        tensor((5, 4)) @ op
    for method, shape in ((op.matvec, (4, 2)), (op.matmat, (4,))):
        with pytest.raises(ValueError, match="shapes do not match"):
            method(tensor(shape))
    with pytest.raises(TypeError, match=r"to_dense\(\)"):
        op @ tensor((4, 2)).to_sparse().requires_grad_()


def test_lazy_strided_and_expanded_tensors(cluster, tensor):
    op, matrix, z = cluster.operator(W), tensor(W), tensor((8, 6), "c16")
    assert z.conj().imag.is_neg()
    views = [z[:4].conj(), z[:4].conj().imag, z[::2, ::3], z.T[:4], z[0, 0].expand(4)]
    for t in (*views, z[:4, :1].real.expand(2, 4, 3), z[0, :3].expand(4, 3)):
        expected = matrix.to(t.dtype) @ t
        assert_close(op @ t, expected)
        if t.ndim < 3:
            assert_close(cluster.matmul(matrix, t), expected)


def test_gradients_that_have_no_memory_of_their_own(cluster, tensor):
    op, t = cluster.operator(W), tensor((4, 3)).requires_grad_()
    for loss in (torch.sum, lambda y: y.sgn().sum()):
        assert_close(*(torch.autograd.grad(loss(m @ t), t) for m in (op, tensor(W))))


def test_the_result_may_be_changed_in_place_and_the_operand_too(cluster, tensor):
    def through(matrix, t):
        hidden = 2 * t
        result = (hidden @ matrix).relu_()
        if matrix is op:
            hidden.zero_()
        return result.view(-1)

    op, matrix = cluster.operator(W), tensor(W)
    assert_same_with_gradient(
        lambda t: through(op, t), lambda t: through(matrix, t), tensor((3, 5))
    )


def test_torch_func(cluster, tensor):
    op, t, func = cluster.operator(W), tensor((4, 3)), torch.func
    transforms = [
        lambda f: func.grad(lambda t: f(t).sum()),
        lambda f: func.vmap(f, in_dims=1),
        lambda f: func.vmap(func.grad(lambda t: f(t).sum()), in_dims=1),
        lambda f: func.hessian(lambda t: f(t).sum()),
        lambda f: lambda t: func.jvp(f, (t,), (t.cos(),)),
        func.jacrev,
        func.jacfwd,
    ]
    for transform in transforms:
        assert_close(*(transform(lambda t, m=m: (m @ t).sin())(t) for m in (op, tensor(W))))
    before = cluster.history.products
    func.jacrev(op.dot)(t)
    assert cluster.history.products == before + 2
    with pytest.raises(TypeError, match=r"vectorize=True.*torch\.func"):
        torch.autograd.functional.jacobian(op.dot, t, vectorize=True)
    with pytest.raises(TypeError, match="only op @ x"):
        func.vmap(lambda t: cluster.matmul(W, t))(t.T)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_compiled_function_leaves_the_product_to_the_workers(cluster, tensor):
    op, matrix = cluster.operator(W), tensor(W)
    compiled = torch.compile(lambda t: ((op @ t.sin()).cos() @ op).sin(), backend="eager")
    assert_same_with_gradient(
        compiled, lambda t: ((matrix @ t.sin()).cos() @ matrix).sin(), tensor((4,))
    )
    assert cluster.history.products == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bfloat16_is_summed_in_single_and_rounded_once(cluster, tensor, dtype):
    weight = torch.nn.Parameter(tensor((6, 3000), "f4").to(dtype), requires_grad=False)
    op, t = cluster.operator(weight), tensor((2, 3000, 3), "f4").bfloat16()

    def exact(t):
        return (weight.double() @ t.double()).bfloat16()

    assert_close(op @ t, exact(t), rtol=2**-7, atol=1e-3)
    assert_close(op.submit(t[0]).result(), exact(t[0]), rtol=2**-7, atol=1e-3)
    t.requires_grad_()
    assert_close(*(torch.autograd.grad(f(t).sum(), t) for f in (op.dot, exact)))
    assert (op @ t.float()).dtype == torch.float32
    assert (1j * op @ t).dtype == torch.complex64
    assert cluster.matmul(weight, t.detach()[0]).dtype == dtype
    assert cluster.matmul(weight.float().cpu().numpy(), t.detach()[0]).dtype == torch.float32


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_chooses_the_dtype_as_for_torch_matmul(cluster, tensor, places, narrow):
    for dtype in ("f4", "f8"):
        matrix, t = tensor((5, 4), dtype), tensor((4, 3), dtype).requires_grad_()
        op = cluster.operator(matrix)
        with torch.autocast(places[0], narrow):
            got, expected = op @ t, matrix @ t
            others = [op.submit(t.detach()).result(), cluster.matmul(matrix, t.detach())]
        for result in (got, *others):
            assert_close(result, (matrix @ t).to(expected.dtype), rtol=2**-7, atol=1e-5)
        assert_close(*(torch.autograd.grad(y.sum(), t) for y in (got, matrix @ t)))


def test_no_gradient_is_dropped_in_silence(cluster, tensor):
    op, t = cluster.operator(W), tensor((4, 4))
    uses = [op.submit, cluster.operator, lambda t: cluster.matmul(W, t)]
    uses += [lambda t: gpucode.matmul(t, W.T), lambda t: op.dot(t, out=tensor((5, 4)))]
    for use in uses:
        with pytest.raises(ValueError, match=r"requires gradients.*detach\(\)"):
            use(torch.nn.Parameter(t))
        with forward_ad.dual_level(), pytest.raises(ValueError, match="requires gradients"):
            use(forward_ad.make_dual(t, t))
    for mode in (torch.no_grad, torch.inference_mode):
        parameter = torch.nn.Parameter(t)
        with mode():
            for result in (op @ parameter, op.submit(parameter).result(), uses[2](parameter)):
                assert not result.requires_grad
                assert_close(result, tensor(W) @ t)


def test_out(cluster, tensor):
    op, t = cluster.operator(W), tensor((2, 4, 3))
    for x in (t, t.bfloat16(), t[0], t[0, :, 0]):
        expected = (tensor(W) @ x.double()).to(x.dtype)
        out = torch.empty_like(expected)
        assert op.dot(x, out=out) is out
        assert_close(out, expected)
    assert_is_product(op.dot(t[0], out=np.empty((5, 3))), W, t[0].cpu().numpy())
    assert_close(op.dot(W.T, out=tensor((5, 5))), tensor(W @ W.T))
    refused = {
        "out requires gradients": tensor((5, 3)).requires_grad_(),
        r"out is torch.bfloat16.*product is torch.float64": tensor((5, 3)).bfloat16(),
        r"shape \(3, 5\).*shape \(5, 3\)": tensor((3, 5)),
        "broadcast": tensor((5, 1)).expand(5, 3),
    }
    for message, out in refused.items():
        with pytest.raises(ValueError, match=message):
            op.dot(t[0], out=out)


def test_autograd_notices_that_out_has_overwritten_what_it_saved(cluster, tensor):
    saved = tensor((5,))
    loss = (tensor((5,)).requires_grad_() * saved).sum()
    cluster.matmul(W, tensor((4,)), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_backward_pass_on_another_thread_and_after_closing(cluster, tensor):
    op, t = cluster.operator(W), tensor((4,)).requires_grad_()
    loss = (op @ t).sum()
    thread = threading.Thread(target=loss.backward, kwargs={"retain_graph": True})
    thread.start()
    thread.join()
    assert_close(t.grad, tensor(W).sum(0))
    op.close()
    with pytest.raises(gpucode.GpucodeError, match="operator is closed"):
        loss.backward()


@pytest.mark.parametrize("places", CUDA_PLACES, indirect=True)
def test_both_passes_keep_the_order_of_a_busy_stream(cluster, tensor):
    matrix, values = tensor((300, 200)), tensor((200, 8))
    op, busy = cluster.operator(matrix), torch.ones(4096, 4096, device="cuda")

    def late(t):
        """A copy that is written only after milliseconds of other work on the current stream."""
        return t * ((busy @ busy @ busy)[0, 0] > 0)

    def through(matrix, t):
        product = matrix @ late(t)
        product.register_hook(late)
        return late(product)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Each scale differs, so that neither stale memory nor a reused result can pass.
        got = [value_and_gradient(lambda t: through(op, t), k * values) for k in (1, 2, 3)]
        others = [late(op.submit(late(4 * values)).result())]
        others += [late(cluster.matmul(matrix, late(5 * values)))]
        others += [late(op.dot(late(6 * values), out=late(values.new_zeros(300, 8))))]
    torch.cuda.synchronize()
    assert_close(got, [value_and_gradient(matrix.matmul, k * values) for k in (1, 2, 3)])
    assert_close(others, [matrix @ (k * values) for k in (4, 5, 6)])
