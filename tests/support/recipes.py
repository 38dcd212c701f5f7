"""The former recipes as flags, as CHANGELOG.md gives them."""

_BOTH = {"momentum": 0, "prior_strength": 3, "saliency": 0}
FORMER = {
    "lean": _BOTH | {"learning_rate": 5e-4, "scale": (100, 1500), "noise": 0.3, "regularizer": 2.7e-6},
    "quick": _BOTH
    | {"state": "lean-fp32", "learning_rate": 7e-4, "scale": (100, 100), "temperature": (4, 4), "hard": True},
}
