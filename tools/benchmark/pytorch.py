"""The same workloads in PyTorch, with Accelerate's accumulation."""

import itertools

import accelerate
import torch
from torch import nn

from benchmark import workloads


class Transformer(nn.Module):
    def __init__(self, workload: workloads.Workload) -> None:
        super().__init__()
        width, self.is_text = workload.width, workload.architecture == "text"
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = (
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options)
            for _ in range(workload.depth)
        )
        self.embed = nn.Embedding(workload.vocabulary_size, width)
        self.blocks = nn.ModuleList(blocks)
        for block in self.blocks:  # Where the Keras model has it.
            block.self_attn.dropout = block.dropout2.p = workload.dropout
        self.out = nn.Linear(
            width, workload.vocabulary_size if self.is_text else workloads.CLASS_COUNT
        )

    def forward(self, tokens):
        x = self.embed(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if self.is_text else None
        for block in self.blocks:
            x = block(x, mask, is_causal=self.is_text)
        return self.out(x if self.is_text else x.mean(1))


class LanguageModel(nn.Module):
    """GPT-2, with its tied output projection, or a BERT encoder with a classifier."""

    def __init__(self, workload: workloads.Workload) -> None:
        super().__init__()
        width, self.is_causal = workload.width, workload.architecture == "gpt2"
        options = {"activation": "gelu", "batch_first": True, "norm_first": self.is_causal}
        self.embed = nn.Embedding(workloads.WORD_VOCABULARY_SIZES[workload.architecture], width)
        nn.init.normal_(self.embed.weight, std=0.03)
        self.positions = nn.Parameter(0.05 * torch.randn(workload.length, width))
        self.drop = nn.Dropout(workload.dropout)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, workload.dropout, **options)
            for _ in range(workload.depth)
        )
        for block in self.blocks:
            block.dropout = nn.Identity()  # Neither model has one inside the feed-forward layer.
        self.out = (
            nn.LayerNorm(width) if self.is_causal else nn.Linear(width, workloads.CLASS_COUNT)
        )
        mask = nn.Transformer.generate_square_subsequent_mask(workload.length)
        self.register_buffer("causal_mask", mask)

    def forward(self, tokens):
        x = self.drop(self.embed(tokens) + self.positions[: tokens.shape[1]])
        for block in self.blocks:
            if self.is_causal:
                x = block(x, self.causal_mask, is_causal=True)
            else:
                x = block(x, src_key_padding_mask=tokens == 0)
        return self.out(x) @ self.embed.weight.T if self.is_causal else self.out(x[:, 0])


class ResNet(nn.Module):
    def __init__(self) -> None:
        import torchvision

        super().__init__()
        self.resnet = torchvision.models.resnet50()

    def forward(self, images):
        return self.resnet(images / 255)


def build_model(workload: workloads.Workload) -> nn.Module:
    if workload.architecture in workloads.WORD_VOCABULARY_SIZES:
        return LanguageModel(workload)
    if workload.architecture == "resnet":
        return ResNet()
    if workload.architecture in ("transformer", "text"):
        return Transformer(workload)
    dropout = [nn.Dropout(workload.dropout)] if workload.dropout else []
    if workload.architecture == "embedding":
        layers = [nn.EmbeddingBag(workload.length, workload.width), *dropout]
    elif workload.architecture == "cnn":
        layers, has_norm = [], workload.has_batch_norm
        for level in range(workload.depth):
            layers.append(nn.LazyConv2d(workload.width << level, 3, bias=not has_norm))
            layers += [nn.LazyBatchNorm2d()] if has_norm else []
            layers += [nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Flatten(), *dropout]
    else:
        widths = workloads.get_dense_widths(workload)
        layers = [x for units in widths for x in (nn.LazyLinear(units), nn.ReLU(), *dropout)]
    return nn.Sequential(*layers, nn.LazyLinear(workloads.CLASS_COUNT))


def convert_to_tensor(array) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    tensor = tensor.long() if tensor.dtype == torch.int32 else tensor
    tensor = tensor.pin_memory() if torch.cuda.is_available() else tensor
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def create_accelerate_loop(workload: workloads.Workload, compiles: bool):
    batches = workloads.create_micro_batches(workload, workloads.XLA_LENGTH_STEP if compiles else 1)
    batches = [tuple(map(convert_to_tensor, batch)) for batch in batches]
    model = build_model(workload)
    if not workload.is_mixed_precision:
        model(batches[0][0])  # It has lazy layers.
    model.to(memory_format=torch.channels_last)
    loss_fn = nn.CrossEntropyLoss(ignore_index=0 if workload.predicts_tokens else -1)

    def compute_loss(model, x, y):
        return loss_fn(model(x).flatten(0, -2), y.flatten())

    compute_loss = torch.compile(compute_loss) if compiles else compute_loss
    return create_loop(workload, model, compute_loss, batches)


def create_loop(workload: workloads.Workload, model: nn.Module, compute_loss, batches):
    accelerator = accelerate.Accelerator(
        gradient_accumulation_steps=workload.steps,
        mixed_precision="bf16" if workload.is_mixed_precision else "no",
    )
    model.to(accelerator.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3, fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)
    batch_iterator = itertools.cycle(batches)
    torch.set_flush_denormal(True)  # As TensorFlow does, and TF32 too.
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")
    torch.backends.cudnn.benchmark = True

    def train(updates: int) -> None:
        for batch in itertools.islice(batch_iterator, updates * workload.steps):
            x, y = (tensor.to(accelerator.device, non_blocking=True) for tensor in batch)
            with accelerator.accumulate(model):
                accelerator.backward(compute_loss(model, x, y))
                optimizer.step()
                optimizer.zero_grad()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return workloads.Loop(train, lambda path: torch.save(model.state_dict(), path))
