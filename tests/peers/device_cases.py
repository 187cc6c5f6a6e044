"""Expressions, and whether each gives a tensor on the GPU or on the host. It needs only torch.

Run on a machine with a GPU, this file checks its own lists.
"""

import copy
import io

import torch

ON_GPU = """
    torch.stack([gpu, gpu]); torch.cat(tensors=(gpu, gpu)); torch.add(input=gpu, other=1)
    torch.tensor(2.0) * gpu; torch.where(torch.tensor(True), gpu, 0); torch.einsum("ij->ji", gpu)
    gpu.sort()[1]; gpu.max(0).values; torch.topk(gpu, 1).indices; torch._foreach_add([gpu], 1)[0]
    host.to(gpu); host.type_as(gpu); host.to(gpu.device); host.to(device=0); gpu.to(torch.int8)
    gpu.view_as(host); gpu.t().reshape_as(host); gpu.clone().copy_(host); gpu[host.long()]
    gpu.new_zeros(1); torch.tensor(gpu); torch.as_tensor(host, device="cuda"); copy.deepcopy(gpu)
    host.type("torch.cuda.LongTensor"); host.type(torch.cuda.LongTensor); torch.cuda.LongTensor(2)
    torch.nn.Linear(2, 2).cuda().bias; torch.nn.Linear(2, 2, device="cuda").weight.data
    torch.nn.functional.one_hot(gpu.long()); torch.nn.utils.get_total_norm([gpu])
    torch.nn.utils.parameters_to_vector([gpu]); torch.nn.utils.rnn.pad_sequence([gpu, gpu])
    gradient(gpu); by_default("cuda"); reloaded(host, "cuda"); host.type(gpu.type()); gpu.sum() * 2
    torch.nn.Linear(2, 2).to(gpu).bias; by_default_type(torch.cuda.FloatTensor)
"""
ON_HOST = """
    torch.ones(2); torch.arange(3) * 2; torch.stack([host, host]); host.sort()[1]; host.to(host)
    gpu.cpu(); gpu.to("cpu"); gpu.to(torch.device("cpu")); gpu.to(device="cpu", dtype=torch.int8)
    gpu.to(host); gpu.type_as(host); gpu.to(host.device); gpu.type("torch.LongTensor")
    torch.ones_like(gpu, device="cpu"); gpu.new_ones(1, device=torch.device("cpu"))
    host.view_as(gpu); host.t().reshape_as(gpu); host.clone().copy_(gpu); host.expand_as(gpu)
    torch.tensor([gpu.sum(), gpu.max()]); torch.tensor(gpu.tolist()); torch.tensor(gpu.shape)
    torch.nn.Linear(2, 2).cuda().cpu().bias; torch.nn.Linear(2, 2).cuda().to("cpu").bias
    gradient(host); by_default("cpu"); torch.as_tensor(gpu, device="cpu"); torch.zeros(two + 1)
    torch.arange(two); torch.full([2], two); host.repeat(two, 1); host.new_tensor(gpu)
    torch.nn.functional.pad(host, (0, two)); by_default_type(torch.FloatTensor)
"""


def expressions(text):
    return [each.strip() for each in text.replace("\n", ";").split(";") if each.strip()]


def gradient(tensor):
    leaf = tensor.clone().requires_grad_()
    leaf.square().sum().backward()
    return leaf.grad


def by_default(device):
    with torch.device(device):
        return torch.ones(2)


def by_default_type(kind):
    torch.set_default_tensor_type(kind)
    tensor = torch.ones(2)
    torch.set_default_tensor_type(torch.FloatTensor)
    return tensor


def reloaded(tensor, device):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location=device)


def value_of(expression):
    host = torch.ones(2, 2)
    names = {"copy": copy, "host": host, "gpu": host.cuda(), "two": torch.tensor(2).cuda()}
    # Under this file's name, so that launch takes it for the user's code.
    return eval(compile(expression, __file__, "eval"), globals() | names)


if __name__ == "__main__":
    for text, kind in (ON_GPU, "cuda"), (ON_HOST, "cpu"):
        wrong = [each for each in expressions(text) if value_of(each).device.type != kind]
        print(kind, wrong or "as listed")
