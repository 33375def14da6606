"""The functions under PyTorch's compilers, transforms and training tools."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torchvision import tv_tensors

import iou_ext
from iou_ext import reference
from tests.support import (
    assert_same,
    assert_within,
    compute_value_and_grads,
    make_boxes,
    make_leaf,
    make_mixed_boxes,
)

pytestmark = pytest.mark.torch_integration

DIFFERENTIABLE = {
    "mean": lambda api, a, b: api.iou_loss(a, b, "ciou"),
    "masked": lambda api, a, b: api.iou_loss(a, b, "all", mask=b[..., 0] > 9),
    "weighted": lambda api, a, b: api.iou_loss(
        a, b, weight=b[..., :1].long(), normalizer=40 * b.shape[-2]
    ),
    "learned weight": lambda api, a, b: api.iou_loss(a, b, weight=a[..., 2], normalizer=b.sum()),
    "aligned": lambda api, a, b: api.aligned_iou(a, b[..., :1, :], "eiou", fmt="cxcywh"),
    "pairwise": lambda api, a, b: api.pairwise_iou(a, b, "giou"),
}


@pytest.fixture(params=DIFFERENTIABLE)
def fused_and_reference(request):
    function = DIFFERENTIABLE[request.param]
    return (lambda a, b: function(iou_ext, a, b)), (lambda a, b: function(reference, a, b))


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def run_nondifferentiable(a, b):
    matched = iou_ext.match(a, b, high=0.5, low=0.2, keep_best=True)
    return *iou_ext.loss_and_grad(a, b, "all", mask=b[..., 0] > 9), matched.index, matched.iou


def assert_close(actual, expected):
    for result, expected_value in zip(actual, expected, strict=True):
        assert (result.dtype, result.device) == (expected_value.dtype, expected_value.device)
        assert_within(result, expected_value, 1e-5 * expected_value.abs().max().item())


def get_library_nodes(graph):
    return [node for node in graph.nodes if str(node.target).startswith("iou_ext.")]


def test_compile_once_for_any_number_of_boxes(device, fused_and_reference):
    fused, reference_function = fused_and_reference
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fused, backend=counter, fullgraph=True, dynamic=True)
    for rows in (7, 12, 300):
        a, b = (make_boxes(rows, device=device) for _ in range(2))
        assert_close(
            compute_value_and_grads(compiled, a, b),
            compute_value_and_grads(reference_function, a, b),
        )
    assert counter.frame_count == 1
    assert get_library_nodes(counter.graphs[0].graph)


def test_inductor(device):
    def step(api, a, b):
        return sum(function(api, a * 2, b).sum() for function in DIFFERENTIABLE.values())

    compiled = torch.compile(lambda a, b: step(iou_ext, a, b), fullgraph=True, dynamic=True)
    for rows in (9, 50, 0):
        a, b = (make_boxes(rows, device=device) for _ in range(2))
        if rows == 0:
            assert torch.compile(iou_ext.IoULoss(), fullgraph=True)(a, b) == 0
            continue
        expected = compute_value_and_grads(lambda a, b: step(reference, a, b), a, b)
        assert_close(compute_value_and_grads(compiled, a, b), expected)


def test_compile_a_changing_number_as_normalizer(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(iou_ext.iou_loss, backend=counter, fullgraph=True, dynamic=True)
    a, b = (make_boxes(9, device=device) for _ in range(2))
    for normalizer in (3.5, 4.5, 5.5, 6.5):
        expected = iou_ext.iou_loss(a, b, normalizer=normalizer)
        assert_same(compiled(a, b, normalizer=normalizer), expected)
    assert counter.frame_count == 1


def test_compile_boxes_selected_by_a_mask(device):
    def selected(a, b):
        positive = b[:, 0] > 9
        return iou_ext.iou_loss(a[positive], b[positive])

    a, b = (make_boxes(30, device=device) for _ in range(2))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(selected, backend="aot_eager", fullgraph=True)
        assert_close(
            compute_value_and_grads(compiled, a, b), compute_value_and_grads(selected, a, b)
        )


def test_compile_the_functions_without_gradients(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(run_nondifferentiable, backend=counter, fullgraph=True, dynamic=True)
    for rows in (7, 12):
        a, b = (make_leaf(make_boxes(rows, device=device)) for _ in range(2))
        actual = compiled(a, b)
        assert not any(result.requires_grad for result in actual)
        assert_close(actual, run_nondifferentiable(a, b))
    assert counter.frame_count == 1
    assert len(get_library_nodes(counter.graphs[0].graph)) == 2


def test_a_compiled_loss_rounds_last_and_keeps_rows_masked_out(device):
    pred, target = make_boxes(2, 40, dtype=torch.float16, device=device)
    weight = torch.rand(40, device=device).round() * 1e-6
    compiled = torch.compile(iou_ext.iou_loss, fullgraph=True, backend="aot_eager")
    for grad_scale in (2.0**16, torch.inf, torch.nan):
        options = {"weight": weight, "grad_output": torch.tensor(grad_scale)}
        actual = compute_value_and_grads(compiled, pred, target, **options)
        assert not actual[1][weight == 0].any()
        assert actual[1].any()
        if grad_scale < torch.inf:
            assert_close(actual, compute_value_and_grads(iou_ext.iou_loss, pred, target, **options))
        else:
            assert not actual[1][weight != 0].isfinite().any()
        assert not compute_value_and_grads(compiled, pred, target, normalizer=0, **options)[1].any()


@pytest.mark.parametrize("name", ["iou_loss", "loss_and_grad", "pairwise_iou", "match"])
def test_torchvisions_bounding_boxes(device, name):
    def function(a, b):
        result = getattr(iou_ext, name)(
            a, b, **({"high": 0.5, "low": 0.2} if name == "match" else {})
        )
        return result[1] if isinstance(result, tuple) else result

    a, b = make_leaf(make_boxes(9, device=device)), make_boxes(9, device=device)
    bounding_boxes = tv_tensors.BoundingBoxes(b, format="XYXY", canvas_size=(99, 99))
    for run in (function, torch.compile(function, fullgraph=True)):
        with tv_tensors.set_return_type("TVTensor" if run is function else "Tensor"):
            actual, expected = run(a, bounding_boxes), function(a, b)
        assert type(actual) is torch.Tensor
        assert_close([actual], [expected])
        if expected.requires_grad:
            assert_close(*(torch.autograd.grad(value.sum(), a) for value in (actual, expected)))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, fused_and_reference, strict):
    fused, reference_function = fused_and_reference

    class Module(torch.nn.Module):
        def forward(self, a, b):
            return fused(a, b), *run_nondifferentiable(a, b)

    rows = {0: torch.export.Dim("rows", min=2)}
    examples = tuple(make_boxes(7, device=device) for _ in range(2))
    program = torch.export.export(Module(), examples, dynamic_shapes=(rows, rows), strict=strict)
    assert len(get_library_nodes(program.graph)) == 3
    a, b = make_boxes(2, 20, device=device)
    assert_close(program.module()(a, b), (reference_function(a, b), *run_nondifferentiable(a, b)))
    # It was traced with no gradient, and must still give one.
    tangent = torch.rand_like(a)
    for module in (program.module(), program.run_decompositions().module()):

        def exported(a, b, module=module):
            return module(a, b)[0]

        assert_close(
            compute_value_and_grads(exported, a, b),
            compute_value_and_grads(reference_function, a, b),
        )
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(a, tangent)
            assert_close(
                *(forward_ad.unpack_dual(f(dual, b)) for f in (exported, reference_function))
            )


def test_fake_and_meta_tensors(device, fused_and_reference):
    def get_layouts(a, b):
        results = (
            *compute_value_and_grads(fused_and_reference[0], a, b),
            *run_nondifferentiable(a, b),
        )
        return [(result.shape, result.dtype) for result in results]

    a, b = make_boxes(2, 3, 6, dtype=torch.float16, device=device)
    assert get_layouts(a.to("meta"), b.to("meta")) == (expected := get_layouts(a, b))
    with FakeTensorMode() as mode:
        assert get_layouts(mode.from_tensor(a), mode.from_tensor(b)) == expected


def test_torch_func(device, fused_and_reference):
    """Against the fused backward pass, which the transforms themselves do not use."""
    fused, _ = fused_and_reference
    a, b = make_boxes(2, 5, device=device)
    jacobian = torch.autograd.functional.jacobian(lambda a: fused(a, b), a)
    tangent = torch.rand_like(a)
    along = (jacobian * tangent).sum((-2, -1))
    assert_close([torch.func.jacrev(fused)(a, b)], [jacobian])
    assert_close([torch.func.jvp(lambda a: fused(a, b), (a,), (tangent,))[1]], [along])
    grad = torch.func.grad(lambda a: fused(a, b).sum())(a)
    assert_close([grad], [compute_value_and_grads(fused, a, b)[1]])
    with forward_ad.dual_level():
        dual = fused(forward_ad.make_dual(a, tangent), b)
        assert_close([forward_ad.unpack_dual(dual).tangent], [along])
    # Vectorising it sends a batched gradient through the fused function's backward.
    batched = torch.autograd.functional.jacobian(lambda a: fused(a, b), a, vectorize=True)
    assert_close([batched], [jacobian])


def test_vmap(device, fused_and_reference):
    def run_all_functions(a, b):
        return fused_and_reference[0](a, b), *run_nondifferentiable(a, b)

    a, b = make_boxes(2, 3, 6, device=device)
    expected = map(torch.stack, zip(*map(run_all_functions, a, b), strict=True))
    assert_close(torch.vmap(run_all_functions)(a, b), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, fused_and_reference, reentrant):
    fused, reference_function = fused_and_reference
    a, b = map(make_leaf, make_boxes(2, 40, device=device))
    checkpoint(lambda a, b: fused(a + 0, b), a, b, use_reentrant=reentrant).sum().backward()
    assert_close((a.grad, b.grad), compute_value_and_grads(reference_function, a, b)[1:])


def test_saved_tensors_may_move(device):
    pred, target, weight = *make_boxes(2, 40, device=device), torch.rand(40, device=device)
    options = {"weight": weight, "reduction": "none"}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.cpu().clone(), lambda t: t.to(device)
    ):
        actual = compute_value_and_grads(iou_ext.iou_loss, pred, target, **options)
    assert_close(actual, compute_value_and_grads(reference.iou_loss, pred, target, **options))


def test_a_wrapper_subclass(device):
    a, b, target = make_boxes(3, 9, device=device)
    both = iou_ext.iou_loss(TwoTensor(a.clone(), b.clone()), target)
    assert_close((both.a, both.b), (iou_ext.iou_loss(a, target), iou_ext.iou_loss(b, target)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("failure", [None, "overflow", "nan"])
def test_grad_scaler(device, dtype, failure):
    features, target = make_boxes(2, 4096, device=device) * 30
    head = torch.nn.Linear(4, 4, device=device)
    head.weight.data = torch.eye(4, device=device)
    optimizer = torch.optim.SGD([head.bias], lr=1e4)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**127 if failure == "overflow" else 2.0**16)
    if failure == "nan":
        target[5, 2] = torch.nan
    with torch.autocast(device, dtype):
        pred = head(features)
        loss = iou_ext.iou_loss(pred, target) * (4 if failure == "overflow" else 1)
    assert pred.dtype == dtype
    before = head.bias.detach().clone()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    if failure:
        assert_same(head.bias, before)
    else:
        expected = compute_value_and_grads(reference.iou_loss, pred.float(), target)[1].sum(0)
        assert_within((before - head.bias) / 1e4, expected, 0.02 * expected.abs().max().item())


def test_python_threads(device):
    inputs = [make_mixed_boxes(2, 30_000, device=device) for _ in range(8)]

    def run_step(boxes):
        return compute_value_and_grads(iou_ext.iou_loss, *boxes, "ciou")

    with ThreadPoolExecutor(4) as pool:
        for boxes, actual in zip(inputs, pool.map(run_step, inputs), strict=True):
            assert_close(actual, run_step(boxes))


def compute_sample_loss(samples):
    return iou_ext.iou_loss(*samples[0])


def test_data_loader_workers():
    samples = [make_boxes(2, 30_000) for _ in range(4)]
    expected = [iou_ext.iou_loss(*boxes) for boxes in samples]  # starts OpenMP before the fork
    loader = torch.utils.data.DataLoader(
        samples, num_workers=2, collate_fn=compute_sample_loss, timeout=60
    )
    assert_close(loader, expected)


def test_the_module(device):
    module = iou_ext.IoULoss("CIoU", fmt="xywh")
    assert repr(module) == "IoULoss(kind='ciou', fmt='xywh', reduction='mean')"
    pred, target = make_boxes(2, 9, device=device)
    options = {"weight": pred[:, 0], "mask": pred[:, 1] > 9, "normalizer": 3}
    expected = iou_ext.iou_loss(pred, target, "ciou", fmt="xywh", **options)
    for duplicate in (module, pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert_same(duplicate(pred, target, **options), expected)
