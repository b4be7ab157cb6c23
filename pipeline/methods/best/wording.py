"""Prompts that suit the data: they say what kind of thing the photos show, which the backbone itself can tell."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Label
from pipeline.methods.base import Context
from pipeline.methods.best.ingredients.base import ClassTexts
from pipeline.methods.best.settings import BestSettings

SUBJECTS = (
    "food, drink, footwear, clothing, accessory, furniture, product, tool, vehicle, animal, plant, scene, building, "
    "material, artwork, object"
).split(", ")
PLAIN = "a photo of {}"


class Wording(nn.Module):
    subject: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.settings = context, context.config.section(BestSettings)
        self.register_buffer("subject", torch.tensor(-1))

    def choose(self, pooled: Tensor) -> str | None:
        """Take the subject that most photos are nearest to, unless the settings leave no use for one."""
        if self.settings.quick or self.settings.templates or not self.context.backbone.has_text:
            return None
        self.subject = (pooled @ self._embed([PLAIN], SUBJECTS).T).argmax(1).bincount().argmax()
        return SUBJECTS[self.subject]

    def _embed(self, templates: Sequence[str], texts: Sequence[object]) -> Tensor:
        """Unit features [texts, D], averaged over the templates; zeros for a backbone without a text tower."""
        if not self.context.backbone.has_text:
            return torch.zeros(len(texts), self.context.backbone.width, device=self.subject.device)
        parts = (
            self.context.text.embed([template.replace("{}", str(text)) for text in texts]) for template in templates
        )
        return F.normalize(sum(parts, torch.zeros(())), dim=-1)

    @property
    def _own(self) -> list[str]:
        return [PLAIN] if self.subject < 0 else [PLAIN, f"{PLAIN}, a type of {SUBJECTS[self.subject]}"]

    def classes(self, labels: Sequence[Label]) -> ClassTexts:
        words, numbers = self.context.vocabulary.widened(labels), self.context.numbers
        places = numbers(words.number(labels))
        templates = self.settings.templates or self._own
        texts, objects = (
            self._embed(templates, labels),
            self._embed(self.settings.object_templates or self._own, words.objects),
        )
        attributes = self._embed([PLAIN if self.subject < 0 else f"{PLAIN} {SUBJECTS[self.subject]}"], words.attributes)
        leaning = F.normalize(texts + self.settings.object_weight * objects[places[:, 1]], dim=-1)
        return ClassTexts(texts, leaning, attributes, objects, places, self.context.seen_rows(labels))
