"""Embeddings for images and sound: anything will do that gives a vector for each position."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import gelu

from tracer.config.schema import Config
from tracer.config.tables import AudioTable, ImageTable
from tracer.model.checks import checked, step
from tracer.model.embedding import Embedding, TokenEmbedding
from tracer.model.learned import Learned


class PatchEmbedding(Embedding):
    """Cut an image into patches, and treat each patch's pixels as one token."""

    def __init__(self, config: Config, image: ImageTable) -> None:
        pixels = image.channels * image.patch * image.patch_width
        sizes = {"channels": image.channels, "height": image.height, "width": image.width}
        super().__init__(config, config.d_model, patches=image.patches, pixels=pixels, **sizes)
        self.patch = (image.patch, image.patch_width)
        self.w_patch = nn.Linear(pixels, config.d_model)
        self.class_token = Learned(config.d_model) if image.class_token else None

    @checked
    def forward(
        self, image: Float[Tensor, "batch channels height width"], start: int = 0
    ) -> Float[Tensor, "batch len d_model"]:
        patches = nn.functional.unfold(image, self.patch, stride=self.patch).mT
        patches = step("patches", patches, "batch patches pixels")
        x = step("tokens", self.w_patch(patches), "batch patches d_model")
        if self.class_token:
            token = step("class_token", self.class_token(), "d_model")
            x = torch.cat([token.expand(len(x), 1, -1), x], dim=1)
        return self.finish(x, start)


class AudioEmbedding(Embedding):
    """Two convolutions over a spectrogram. The second halves the number of frames."""

    def __init__(self, config: Config, audio: AudioTable) -> None:
        super().__init__(config, config.d_model, mels=audio.mels)
        self.conv_1 = nn.Conv1d(audio.mels, config.d_model, 3, padding=1)
        self.conv_2 = nn.Conv1d(config.d_model, config.d_model, 3, padding=1, stride=2)

    @checked
    def forward(
        self, sound: Float[Tensor, "batch mels frames"], start: int = 0
    ) -> Float[Tensor, "batch len d_model"]:
        x = step("convolved", gelu(self.conv_1(sound)), "batch d_model frames")
        x = step("tokens", gelu(self.conv_2(x)).mT, "batch len d_model")
        return self.finish(x, start)


def make_embedding(config: Config) -> Embedding:
    if config.image:
        return PatchEmbedding(config, config.image)
    return AudioEmbedding(config, config.audio) if config.audio else TokenEmbedding(config)
