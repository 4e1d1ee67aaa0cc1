"""Torch-Pruning on the same weights and rows. It needs torch, torch-pruning, safetensors, huggingface-hub and numpy:

    python -m experiments.pretrained.torch_side deit resnet smollm

Run `python -m experiments.pretrained rows` first. Every criterion is tried by layer and globally, on each choice of
layers; the best on rows of the statistics is then scored on the test rows.
"""

import copy
import itertools
import json
import sys
import time

import torch
import torch_pruning as tp
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from experiments.pretrained.setting import BUDGETS, ROWS, RUNS, download, rows

CRITERIA = {
    "L2": lambda: tp.importance.GroupMagnitudeImportance(p=2),
    "LAMP": tp.importance.LAMPImportance,
    "FPGM": tp.importance.FPGMImportance,
    "Taylor": tp.importance.GroupTaylorImportance,
    "Hessian": tp.importance.GroupHessianImportance,
}
# Rows in a batch, for the choice among criteria, and for the squared gradients of single rows.
SIZES = {"deit": (10, 40, 100), "resnet": (20, 40, 100), "smollm": (4, 4, 64)}


def group(**modules):
    return nn.ModuleDict(modules)


class Deit(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token, self.pos_embed = nn.Parameter(torch.zeros(1, 1, 192)), nn.Parameter(torch.zeros(1, 197, 192))
        self.patch_embed = group(proj=nn.Conv2d(3, 192, 16, 16))
        self.blocks = nn.ModuleList(
            group(
                norm1=nn.LayerNorm(192, 1e-6),
                attn=group(qkv=nn.Linear(192, 576), proj=nn.Linear(192, 192)),
                norm2=nn.LayerNorm(192, 1e-6),
                mlp=group(fc1=nn.Linear(192, 768), fc2=nn.Linear(768, 192)),
            )
            for _ in range(12)
        )
        self.norm, self.head = nn.LayerNorm(192, 1e-6), nn.Linear(192, 1000)

    def forward(self, x):
        x = self.patch_embed.proj(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1) + self.pos_embed
        for block in self.blocks:
            fused = block.attn.qkv(block.norm1(x)).reshape(*x.shape[:2], 3, 3, -1).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(*fused.unbind(0), scale=1 / 8)
            x = x + block.attn.proj(attended.transpose(1, 2).flatten(2))
            x = x + block.mlp.fc2(functional.gelu(block.mlp.fc1(block.norm2(x))))
        return self.head(self.norm(x)[:, 0])

    def size(self):
        """Multiply-adds as jswarm counts them: matrix products and convolutions."""
        linear = sum(module.weight.numel() for module in self.blocks.modules() if isinstance(module, nn.Linear))
        attention = sum(2 * 197 * block.attn.proj.in_features for block in self.blocks)
        return 197 * (linear + attention) + 196 * self.patch_embed.proj.weight.numel() + self.head.weight.numel()

    def options(self, layers):
        fused = [block.attn.qkv for block in self.blocks]
        stream = [self.patch_embed.proj, *(part for b in self.blocks for part in (b.attn.proj, b.mlp.fc2))]
        ignored = {"feed-forward": [*stream, *fused], "with attention": stream}[layers]
        unwrapped = [(self.cls_token, 2), (self.pos_embed, 2)]
        heads = dict.fromkeys(fused, 3)
        return {"ignored_layers": [self.head, *ignored], "num_heads": heads, "unwrapped_parameters": unwrapped}


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.fc, self.blocks, inputs = nn.Linear(512, 1000), [], 64
        for stage, width in enumerate((64, 128, 256, 512), 1):
            for _ in range(2):
                block = group(
                    conv1=nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False),
                    bn1=nn.BatchNorm2d(width),
                    conv2=nn.Conv2d(width, width, 3, 1, 1, bias=False),
                    bn2=nn.BatchNorm2d(width),
                )
                if width > inputs:
                    block["downsample"] = nn.Sequential(
                        nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width)
                    )
                self.blocks.append(block)
                inputs = width
            self.add_module(f"layer{stage}", nn.ModuleList(self.blocks[-2:]))

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        for block in self.blocks:
            y = block.bn2(block.conv2(block.bn1(block.conv1(x)).relu()))
            x = (y + (block.downsample(x) if "downsample" in block else x)).relu()
        return self.fc(x.mean((2, 3)))

    def size(self):
        parts = [(self.conv1, 112), *((block, 56 >> index // 2) for index, block in enumerate(self.blocks))]
        kernels = [(each.weight, side) for part, side in parts for each in part.modules() if type(each) is nn.Conv2d]
        return sum(kernel.numel() * side**2 for kernel, side in kernels) + self.fc.weight.numel()

    def options(self, layers):
        stream = [self.conv1, *(block.conv2 for block in self.blocks)]
        return {"ignored_layers": [self.fc, *{"inner": stream, "all": []}[layers]]}


class SmolLM(nn.Module):
    def __init__(self):
        super().__init__()

        def linears(**shapes):
            return group(**{f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

        def block():
            return group(
                input_layernorm=nn.RMSNorm(576, 1e-5),
                self_attn=linears(q=(576, 576), k=(576, 192), v=(576, 192), o=(576, 576)),
                post_attention_layernorm=nn.RMSNorm(576, 1e-5),
                mlp=linears(gate=(576, 1536), up=(576, 1536), down=(1536, 576)),
            )

        layers = nn.ModuleList(block() for _ in range(30))
        self.model = group(embed_tokens=nn.Embedding(49152, 576), layers=layers, norm=nn.RMSNorm(576, 1e-5))

    def forward(self, tokens):
        angles = torch.outer(torch.arange(tokens.shape[1]), 100_000 ** -(torch.arange(32) / 32)).repeat(1, 2)
        x = self.model.embed_tokens(tokens)
        for block in self.model.layers:
            y = block.input_layernorm(x)
            *turned, value = (block.self_attn[f"{n}_proj"](y).unflatten(2, (-1, 64)).transpose(1, 2) for n in "qkv")
            turned = [z * angles.cos() + torch.cat([-z[..., 32:], z[..., :32]], -1) * angles.sin() for z in turned]
            attended = functional.scaled_dot_product_attention(*turned, value, is_causal=True, enable_gqa=True)
            x = x + block.self_attn.o_proj(attended.transpose(1, 2).flatten(2))
            y = block.post_attention_layernorm(x)
            x = x + block.mlp.down_proj(functional.silu(block.mlp.gate_proj(y)) * block.mlp.up_proj(y))
        return self.model.norm(x) @ self.model.embed_tokens.weight.T

    def size(self):
        """The blocks' weights."""
        return sum(weight.numel() for weight in self.model.layers.parameters())

    def options(self, layers):
        cut = {layer for block in self.model.layers for layer in (block.mlp.gate_proj, block.mlp.up_proj)}
        leaves = [module for module in self.modules() if not list(module.children())]
        norms = [(module.weight, 0) for module in leaves if isinstance(module, nn.RMSNorm)]
        return {"ignored_layers": [module for module in leaves if module not in cut], "unwrapped_parameters": norms}


NETWORKS = {
    "deit": (Deit, ["feed-forward", "with attention"]),
    "resnet": (ResNet, ["inner", "all"]),
    "smollm": (SmolLM, ["feed-forward"]),
}


def loss(model, x, y):
    logits = model(x)
    if isinstance(model, SmolLM):
        logits, y = logits[:, :-1].flatten(0, 1), y[:, 1:].flatten()
    return functional.cross_entropy(logits, y.long())


@torch.no_grad()
def score(model, x, y, batch):
    """The accuracy, or the log perplexity; and the mean loss."""
    if isinstance(model, SmolLM):
        return (
            torch.stack([loss(model, *pair) for pair in zip(x.split(batch), y.split(batch), strict=True)]).mean(),
        ) * 2
    logits = torch.cat([model(part) for part in x.split(batch)])
    return logits.argmax(1).eq(y).float().mean(), functional.cross_entropy(logits, y)


def gradients(model, x, y, batch, singles):
    """The summed gradient for the Taylor criterion, and the squared ones of single rows for the Hessian one."""
    sums, squares = ([torch.zeros_like(weight) for weight in model.parameters()] for _ in range(2))
    parts = [*torch.arange(singles).split(1), *torch.arange(singles, len(x)).split(batch)]
    for part in filter(len, parts):
        found = torch.autograd.grad(len(part) * loss(model, x[part], y[part]), list(model.parameters()))
        for total, square, gradient in zip(sums, squares, found, strict=True):
            total += gradient
            if len(part) == 1:
                square.addcmul_(gradient, gradient)
    return {"Taylor": sums, "Hessian": squares}


def cut(model, example, found, criterion, ratio, globally, layers):
    small = copy.deepcopy(model)
    for weight, gradient in zip(small.parameters(), found.get(criterion, ()), strict=False):
        weight.grad = gradient
    options = {"pruning_ratio": ratio, "global_pruning": globally, **small.options(layers)}
    tp.pruner.BasePruner(small, example, CRITERIA[criterion](), **options).step()
    return small


def within(model, budget, make):
    """The model at the lowest pruning ratio that meets the budget, to half a percent, or None."""
    whole, low, high, ratio, best = model.size(), 0.0, 1.0, 1 - budget, None
    for _ in range(8):
        small = make(ratio)
        if (share := small.size() / whole) > budget:
            low = ratio
        else:
            high, best = ratio, small
            if share > budget - 0.005:
                break
        # What is saved is nearly in proportion to the ratio.
        ratio *= (1.002 - budget) / max(1 - share, 1e-3)
        ratio = ratio if low < ratio < high else (low + high) / 2
    return best


@torch.no_grad()
def refreshed(model, x, batch):
    """New BatchNorm statistics for the pruned model."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
    for part in x.split(batch) if norms else ():
        model.train()(part)
    return model.eval()


def run(name):
    network, choices = NETWORKS[name]
    model, (batch, choosing, singles) = network().eval(), SIZES[name]
    model.load_state_dict(load_file(download(name, "model.safetensors")))
    arrays = {key: torch.from_numpy(array) for key, array in rows(name).items()}
    arrays = {key: array.permute(0, 3, 1, 2) if array.ndim == 4 else array for key, array in arrays.items()}
    x, y, test = arrays["x"][: ROWS[name]], arrays["y"][: ROWS[name]], (arrays["test_x"], arrays["test_y"])
    result = {"whole": score(model, *test, batch)[0].item(), "size": model.size(), "rows": []}
    found, example = gradients(model, x, y, batch, singles), x[:1, :2] if name == "smollm" else x[:1]
    # The choice is made on rows that gave no gradient.
    other = arrays["x"][-choosing:], arrays["y"][-choosing:]
    for budget in BUDGETS[name]:
        tried, best = {}, None
        for setting in itertools.product(CRITERIA, (False, True), choices):
            criterion, globally, layers = setting
            small = within(model, budget, lambda ratio, s=setting: cut(model, example, found, s[0], ratio, *s[1:]))
            if small is not None:
                label = f"{criterion}, {'global' if globally else 'by layer'}, {layers}"
                tried[label] = score(refreshed(small, x[:choosing], batch), *other, batch)[1].item()
                best = (label, small) if tried[label] == min(tried.values()) else best
        label, small = best
        row = {"budget": budget, "criterion": label, "share": small.size() / model.size(), "tried": tried}
        result["rows"].append(row | {"score": score(refreshed(small, x, batch), *test, batch)[0].item()})
        print(name, result["whole"], result["rows"][-1], time.process_time(), flush=True)
    return result


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        if not (path := RUNS / f"torch-{name}.json").exists():
            path.write_text(json.dumps(run(name)))
