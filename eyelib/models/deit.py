"""Paper 1's student: a DeiT that reads an image at several patch sizes at once."""

from collections.abc import Sequence

import torch
from timm.layers import PatchEmbed, resample_abs_pos_embed, resample_patch_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from eyelib.errors import EyelibError
from eyelib.models.outputs import logits_of
from eyelib.models.pretrained import Normalise


class PatchScale(nn.Module):
    """The embedding for one patch size: images (B, 3, H, W) to tokens (B, 2 + patches, width)."""

    def __init__(self, vit: VisionTransformer, patch: int) -> None:
        super().__init__()
        self.patch = patch
        kernel, bias, tokens, positions = _starting_weights(vit, patch)
        # What pretraining made for this patch size stays frozen. Resampled weights have to learn.
        is_new = patch != vit.patch_embed.patch_size[0]
        self.kernel = nn.Parameter(kernel, requires_grad=is_new)
        self.bias = nn.Parameter(bias, requires_grad=is_new)
        self.positions = nn.Parameter(positions, requires_grad=is_new)
        self.tokens = nn.Parameter(tokens)  # the class token, then the distillation token

    def forward(self, images: Tensor) -> Tensor:
        grid = nn.functional.conv2d(images, self.kernel, self.bias, stride=self.patch)  # Eq. 4-5
        patches = grid.flatten(2).transpose(1, 2)
        tokens = self.tokens.expand(len(images), -1, -1)
        return torch.cat([tokens, patches], dim=1) + self.positions  # Eq. 6-7


class TwoHeads(nn.Module):
    """The class and distillation tokens (B, 2, width) to two sets of logits (B, classes)."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.class_head = nn.utils.skip_init(nn.Linear, width, classes)
        self.distillation_head = nn.utils.skip_init(nn.Linear, width, classes)
        for weights in self.parameters():
            nn.init.zeros_(weights)  # training starts from "every class is equally likely"

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.class_head(tokens[:, 0]), self.distillation_head(tokens[:, 1])


class MultiscaleDeiT(nn.Module):
    """Images (B, 3, H, W) in [0, 1] to the class and distillation heads' logits (B, classes)."""

    def __init__(
        self,
        vit: VisionTransformer,
        classes: int,
        patch_sizes: Sequence[int] = (16, 32),
        blocks: int | None = None,
    ) -> None:
        super().__init__()
        if (
            vit.global_pool != "token"
            or vit.num_reg_tokens
            or type(vit.patch_embed) is not PatchEmbed
        ):
            raise EyelibError("`student` must be a plain ViT or DeiT that reads its class token.")
        if blocks and blocks > len(vit.blocks):
            raise EyelibError(f"`blocks` is {blocks}, but this student has {len(vit.blocks)}.")
        self.normalise = Normalise(vit)
        self.scales = nn.ModuleList(PatchScale(vit, patch) for patch in patch_sizes)
        self.image_size: int = vit.patch_embed.img_size[0]
        self.shape = (3, self.image_size, self.image_size)
        # Where each scale's two special tokens, and its patches, stand in the joined sequence
        self.special: list[int] = []
        self.patches: dict[int, slice] = {}
        start = 0
        for patch in patch_sizes:
            end = start + 2 + (self.image_size // patch) ** 2
            self.special += [start, start + 1]
            self.patches[patch], start = slice(start + 2, end), end
        kept = list(vit.blocks)[:blocks]
        self.encoder = nn.Sequential(vit.norm_pre, *kept, vit.norm).requires_grad_(False)
        self.heads = TwoHeads(vit.embed_dim, classes)

    @property
    def blocks(self) -> list[nn.Module]:
        """The encoder's transformer blocks."""
        return [layer for layer in self.encoder if hasattr(layer, "attn")]

    def encode(self, images: Tensor) -> Tensor:
        """The class and distillation tokens (B, 2, width), each averaged over the scales."""
        images = self.normalise(images)
        joined = torch.cat([scale(images) for scale in self.scales], dim=1)  # Eq. 8
        tokens = self.encoder(joined)  # Eq. 13-14 in each block
        return tokens[:, self.special].unflatten(1, (len(self.scales), 2)).mean(dim=1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.heads(self.encode(images))

    def predict(self, images: Tensor) -> Tensor:
        """The mean of the two heads' logits (B, classes), which is how DeiT predicts."""
        return logits_of(self(images))


@torch.no_grad()
def _starting_weights(vit: VisionTransformer, patch: int) -> list[Tensor]:
    """The trunk's kernel, bias, two tokens and positions, resampled to suit `patch`."""
    embedding, width = vit.patch_embed, vit.embed_dim
    assert vit.cls_token is not None
    assert vit.pos_embed is not None
    tokens = torch.cat([vit.cls_token, getattr(vit, "dist_token", vit.cls_token)], dim=1)
    # A plain ViT has one special position, which both tokens get. DeiT III has none.
    special = 0 if vit.no_embed_class else vit.num_prefix_tokens
    token_positions = vit.pos_embed[:, [0, special - 1]] if special else torch.zeros_like(tokens)
    kernel, patch_positions = embedding.proj.weight, vit.pos_embed[:, special:]
    if patch != embedding.patch_size[0]:
        kernel = resample_patch_embed(kernel, [patch, patch])
        grid = [side // patch for side in embedding.img_size]
        patch_positions = resample_abs_pos_embed(patch_positions, grid, num_prefix_tokens=0)
    bias = torch.zeros(width) if embedding.proj.bias is None else embedding.proj.bias
    positions = torch.cat([token_positions, patch_positions], dim=1)
    return [weights.clone().contiguous() for weights in (kernel, bias, tokens, positions)]
