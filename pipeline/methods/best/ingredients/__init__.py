"""The light models that `best` blends. Each is fitted in about a second, and gives some scores for each class."""

from pipeline.methods.best.ingredients.base import Ingredient
from pipeline.methods.best.ingredients.counts import Plausibility, Prior
from pipeline.methods.best.ingredients.photos import Means, Neighbours
from pipeline.methods.best.ingredients.texts import Hubs, Text, Words

INGREDIENTS: dict[str, type[Ingredient]] = {
    "means": Means,
    "neighbours": Neighbours,
    "text": Text,
    "hubs": Hubs,
    "words": Words,
    "prior": Prior,
    "plausibility": Plausibility,
}
