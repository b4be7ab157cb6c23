"""T_s of SalientFusion's Eq. 5: Segment Anything proposes regions, and a scorer's tokens say which are the subject."""

import math
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.encoders.base import Standardize
from pipeline.encoders.description import Weights
from pipeline.encoders.views import MAP_SIZE
from pipeline.encoders.weights import loading, read_tensors

# From the names in transformers' copy to those of the segment-anything package, applied in order.
RENAMES = (
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"neck\.conv1", "neck.0"),
    (r"neck\.layer_norm1", "neck.1"),
    (r"neck\.conv2", "neck.2"),
    (r"neck\.layer_norm2", "neck.3"),
    (r"mask_embed\.conv1", "mask_downscaling.0"),
    (r"mask_embed\.layer_norm1", "mask_downscaling.1"),
    (r"mask_embed\.conv2", "mask_downscaling.3"),
    (r"mask_embed\.layer_norm2", "mask_downscaling.4"),
    (r"mask_embed\.conv3", "mask_downscaling.6"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"layer_norm", "norm"),
    (r"layers\.0\.(weight|bias)$", r"layers.1.\1"),
    (r"proj_in", "layers.0"),
    (r"proj_out", "layers.2"),
    (r"\.point_embed\.", ".point_embeddings."),
    (r".*embedding\.positional_embedding", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
)

WORKING_SIZE = 56
SHARPNESS = 100.0
OWN_VOTE = 2.0
CLOSE_UP = 0.55
"""If no part of a photo is this unlike its edge, it has no background."""


def load_sam(weights: Weights) -> Any:
    """The package's model, from an official checkpoint or transformers' copy. Its size is read off the tensors."""
    from segment_anything.build_sam import _build_sam

    with loading(weights.name):
        state = read_tensors(Path(weights.path))
        if "vision_encoder.pos_embed" in state:
            for pattern, replacement in RENAMES:
                state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
        tables = {int(key.split(".")[2]): table for key, table in state.items() if key.endswith("rel_pos_h")}
        _, side, _, width = state["image_encoder.pos_embed"].shape
        unwindowed = [block for block, table in tables.items() if len(table) == 2 * side - 1]
        with torch.device("meta"):
            sam = _build_sam(width, len(tables), width // tables[0].shape[1], unwindowed)
        sam.load_state_dict({key: tensor.float() for key, tensor in state.items()}, assign=True)
    return sam


class ChannelNorm(nn.Module):
    """The package's LayerNorm2d, which squares its input and so overflows in fp16, with torch's fp32 sums."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = original.weight, original.bias, original.eps

    def forward(self, maps: Tensor) -> Tensor:
        channels_last = maps.movedim(1, -1)
        return F.layer_norm(channels_last, self.weight.shape, self.weight, self.bias, self.eps).movedim(-1, 1)


class Segmenter(nn.Module):
    """Three candidate regions for each point of a grid."""

    queries: Tensor
    no_mask: Tensor
    positions: Tensor

    @torch.no_grad()
    def __init__(self, weights: Weights, resolution: int, points: int) -> None:
        super().__init__()
        sam, side = load_sam(weights), resolution // 16
        self.standardize = Standardize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.encoder, self.decoder = sam.image_encoder, sam.mask_decoder
        for layers, index in ((self.encoder.neck, 1), (self.encoder.neck, 3), (self.decoder.output_upscaling, 1)):
            layers[index] = ChannelNorm(layers[index])
        table = F.interpolate(self.encoder.pos_embed.permute(0, 3, 1, 2), side, mode="bicubic", antialias=True)
        self.encoder.pos_embed = nn.Parameter(table.permute(0, 2, 3, 1).contiguous())

        prompter = sam.prompt_encoder
        prompter.image_embedding_size, prompter.input_image_size = (side, side), (resolution, resolution)
        steps = (torch.arange(points) + 0.5) * resolution / points
        grid = torch.cartesian_prod(steps, steps)[:, None]
        sparse, dense = prompter((grid, torch.ones(len(grid), 1)), None, None)
        outputs = torch.cat([self.decoder.iou_token.weight, self.decoder.mask_tokens.weight])
        self.register_buffer("queries", torch.cat([outputs.expand(len(grid), -1, -1), sparse], dim=1))
        self.register_buffer("no_mask", dense[:1].clone())
        self.register_buffer("positions", prompter.get_dense_pe())

    @property
    def blocks(self) -> nn.ModuleList:
        return self.encoder.blocks

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Pixels [B, S, S, 3] in 0..255 to region logits [B, R, S/4, S/4] and each region's predicted IoU [B, R].

        The package's decoder takes one image at a time. These are its steps, over a whole batch.
        """
        decoder, batch = self.decoder, len(pixels)
        images = (self.encoder(self.standardize(pixels)) + self.no_mask).repeat_interleave(len(self.queries), dim=0)
        answers, features = decoder.transformer(images, self.positions, self.queries.repeat(batch, 1, 1))
        features = decoder.output_upscaling(features.transpose(1, 2).reshape(images.shape))
        filters = torch.stack([decoder.output_hypernetworks_mlps[i](answers[:, 1 + i]) for i in (1, 2, 3)], dim=1)
        logits = (filters @ features.flatten(2)).view(batch, -1, *features.shape[2:])
        return logits.float(), decoder.iou_prediction_head(answers[:, 0])[:, 1:].reshape(batch, -1).float()


def relevance(patches: Tensor, foreground: Tensor, background: Tensor) -> Tensor:
    """[B, 1, G, G] the probability that each of `patches` [B, G², D] shows a foreground word, from unit words."""
    logits = SHARPNESS * F.normalize(patches.float(), dim=-1) @ torch.cat([foreground, background]).T
    side = math.isqrt(patches.shape[1])
    return logits.float().softmax(-1)[..., : len(foreground)].sum(-1).view(-1, 1, side, side)


def select_by_words(logits: Tensor, quality: Tensor, relevant: Tensor, threshold: float) -> Tensor:
    """A mask [B, MAP_SIZE, MAP_SIZE] from region logits [B, R, h, w], their quality [B, R] and `relevance`.

    The cut is relative to the picture's most relevant tenth, so a close-up that is all food stays whole.
    """
    score = _vote(logits, quality, relevant)
    return _as_mask(score > threshold * _percentile(score, 90))


def select_subject(logits: Tensor, quality: Tensor, tokens: Tensor, threshold: float) -> Tensor:
    """The same with no words, from the photo's tokens [B, 1 + G², D].

    A subject is unlike the frame's edge, and like the photo as a whole. The second cue keeps what runs over the edge.
    `threshold` is the share of the way from the least likely part of the photo to the most likely.
    """
    tokens, side = F.normalize(tokens.float(), dim=-1), math.isqrt(tokens.shape[1] - 1)
    patches = tokens[:, 1:].unflatten(1, (side, side))
    edge = torch.cat([patches[:, 0], patches[:, -1], patches[:, 1:-1, 0], patches[:, 1:-1, -1]], dim=1)
    # Only the nearest third of the edge counts, since a table and a wall are both background.
    nearest = torch.einsum("bhwd,bed->bhwe", patches, edge).topk(max(1, edge.shape[1] // 3)).values
    unlike_edge = 1 - nearest.mean(-1)[:, None]
    like_photo = torch.einsum("bhwd,bd->bhw", patches, tokens[:, 0])[:, None]
    score = _vote(logits, quality, unlike_edge + like_photo)
    is_close_up = _blur(unlike_edge, 3).amax((2, 3), keepdim=True) < CLOSE_UP
    return _as_mask((score > torch.lerp(_percentile(score, 2), _percentile(score, 99), threshold)) | is_close_up)


def _vote(logits: Tensor, quality: Tensor, relevant: Tensor) -> Tensor:
    """Each region votes its mean relevance onto its pixels, [B, 1, WORKING_SIZE, WORKING_SIZE].

    Small confident regions weigh most, so a dish outvotes the plate that contains it. A pixel in no region keeps its
    own relevance.
    """
    relevant = F.interpolate(relevant, WORKING_SIZE, mode="bilinear")
    regions = _blur(F.interpolate(logits, WORKING_SIZE, mode="area"), 3).sigmoid()
    area = regions.sum((2, 3), keepdim=True) + 1
    votes = (regions * relevant).sum((2, 3), keepdim=True) / area
    weights = regions * quality.clamp(0, 1)[..., None, None] ** 4 / (area / WORKING_SIZE**2).clamp(min=0.02)
    total = (weights * votes).sum(1, keepdim=True) + OWN_VOTE * _blur(relevant, 5)
    return _blur(total / (weights.sum(1, keepdim=True) + OWN_VOTE), 3)


def _percentile(score: Tensor, percent: int) -> Tensor:
    return score.flatten(1).sort().values[:, WORKING_SIZE**2 * percent // 100].view(-1, 1, 1, 1)


def _as_mask(kept: Tensor) -> Tensor:
    """With small holes closed, and at full size."""
    closed = -F.max_pool2d(-F.max_pool2d(kept.float(), 5, 1, 2), 5, 1, 2)
    return F.interpolate(_blur(closed, 3), MAP_SIZE, mode="bilinear")[:, 0] > 0.5


def _blur(maps: Tensor, size: int) -> Tensor:
    return F.avg_pool2d(maps, size, 1, size // 2, count_include_pad=False)
