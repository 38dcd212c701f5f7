"""Describing and verifying what the commands write. Whatever is damaged raises a `UserError`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from maskllm.config.common import ModelOptions
from maskllm.config.inspect import InspectOptions
from maskllm.data import describe_store, is_store
from maskllm.errors import UserError
from maskllm.io.export_manifest import ExportManifest, verify_export, verify_exported_file
from maskllm.io.storage import Location
from maskllm.io.tables import table
from maskllm.masks import MASK_FILE, Mask, difference, find_mask, load_mask
from maskllm.masks.layer_mask import infer_pattern
from maskllm.masks.load import load_unpacked, zeros_of_model
from maskllm.masks.mask import compared_group
from maskllm.model.layers import abbreviate, prunable_layers


@dataclass(frozen=True)
class Description:
    facts: dict[str, Any]
    layers: list[dict[str, Any]] = field(default_factory=list)

    def data(self) -> dict[str, Any]:
        return self.facts | ({"layers": self.layers} if self.layers else {})

    def text(self) -> str:
        width = max(map(len, self.facts))
        lines = [f"{key.replace('_', ' '):{width}}  {_shown(key, x)}" for key, x in self.facts.items()]
        if self.layers:
            rows = [[_shown(key, value) for key, value in layer.items()] for layer in self._merged_layers()]
            lines += ["", table(list(self.layers[0]), rows)]
        return "\n".join(lines)

    def _merged_layers(self) -> list[dict[str, Any]]:
        """Layers that differ only in their block share a row, unless the rows are a comparison."""
        if self.facts["kind"] == "difference":
            return self.layers
        alike: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for layer in self.layers:
            name, *rest = (_shown(key, value) for key, value in layer.items())
            kind = [part for part in name.split(".") if not part.isdigit()]
            alike.setdefault((*kind, *rest), []).append(layer)
        return [rows[0] | {"name": abbreviate([row["name"] for row in rows])} for rows in alike.values()]


def inspect(options: InspectOptions) -> Description:
    """Describe one path, or compare two masks."""
    source, *other = options.paths
    if other:
        return _compare(source, other[0], _own_model(options))
    if is_store(source):
        _refuse_model(options, "tokens")
        return Description({"kind": "tokens", **describe_store(source)})
    folder = Location(source)
    names = {child.name for child in folder.children()}
    if names & {MASK_FILE, "config.yaml", "report.json", "checkpoints"} and "config.json" not in names:
        return _describe_run(folder, options)
    path = find_mask(source)
    if path is None:
        _refuse_model(options, "a model")
        return _describe_model(replace(options, model=source))
    verify_exported_file(path)
    model = _own_model(options)
    return _describe_mask(load_mask(path, model), model)


def _describe_mask(mask: Mask, model: Any) -> Description:
    if model is not None:
        mask.layers(model)
    layers = []
    for name, entry in mask.entries.items():
        if mask.pattern is not None and not mask.pattern.holds(entry.inputs_last()):
            raise UserError(f"The mask says that it is {mask.pattern}, but {name} is not. Make it again.")
        layers.append({"name": name, "shape": list(entry.shape), "sparsity": 1 - entry.kept() / entry.size})
    weights = sum(entry.size for entry in mask.entries.values())
    facts = {
        "kind": "mask",
        "pattern": str(mask.pattern or "unstructured"),
        "accelerated": mask.pattern is not None and mask.pattern.accelerated,
        "method": mask.method,
        "model": mask.model,
        "weights_changed": mask.weights_changed,
        "pruned_layers": len(layers),
        "weights": weights,
        "sparsity": 1 - sum(entry.kept() for entry in mask.entries.values()) / weights,
        "fingerprint": mask.fingerprint(),
    }
    return Description(facts, layers)


def _describe_model(options: ModelOptions, own_mask: Mask | None = None) -> Description:
    # transformers is slow to import, and masks do not need it.
    from maskllm.exports.write import verify_weights
    from maskllm.model.loading import load_config
    from maskllm.packed import format_name

    config, model, name = load_config(options), load_unpacked(options), options.model
    format, folder = format_name(config), Path(model.name_or_path)
    manifest = ExportManifest.find(folder)
    verify_weights(model, own_mask.named_for(model) if own_mask else Mask(None, "", name))
    mask, layers, zeros, weights = zeros_of_model(model, name), [], 0, 0
    for layer in prunable_layers(model):
        entry, size = mask.entries.get(layer.name), layer.weight.numel()
        pruned = 0 if entry is None else size - entry.kept()
        pattern = "dense" if entry is None else str(infer_pattern([entry]) or "unstructured")
        shape = list(layer.weight.shape)
        layers.append({"name": layer.name, "shape": shape, "pattern": pattern, "sparsity": pruned / size})
        zeros, weights = zeros + pruned, weights + size
    facts = {
        "kind": "model",
        "format": format,
        "architecture": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "parameters": model.num_parameters(),
        "pattern": str(mask.pattern or "unstructured") if mask.names else "dense",
        "pruned_layers": len(mask.names),
        "dense_layers": len(layers) - len(mask.names),
        "sparsity": zeros / max(weights, 1),  # of all the blocks' projections, the dense ones too
        "checksums": "match" if manifest else "none recorded",
    }
    if manifest is not None:
        facts |= {"method": mask.method, "model": mask.model, "weights_changed": mask.weights_changed}
        facts |= _users_changes(manifest, Location(folder))
    return Description(facts, layers)


def _users_changes(manifest: ExportManifest, folder: Location) -> dict[str, list[str]]:
    """What differs from the export and is no damage, such as an edited card or template."""
    held = [name for name in manifest.files if (folder / name).exists()]
    edited = manifest.changed(folder, held) if manifest.xxh3 else []
    changes = {"edited_files": edited, "missing_files": [name for name in manifest.files if name not in held]}
    return {kind: names for kind, names in changes.items() if names}


def _describe_run(folder: Location, options: InspectOptions) -> Description:
    facts: dict[str, Any] = {"kind": "run", "finished": False}
    layers: list[dict[str, Any]] = []
    if (folder / MASK_FILE).exists():
        mask = load_mask(str(folder / MASK_FILE))
        described = _describe_mask(mask, _own_model(options))
        facts, layers = described.facts | facts, described.layers
        if (folder / "model").exists():
            checked = _describe_model(replace(options, model=str(folder / "model")), mask)
            facts |= {"finished": True, "checksums": checked.facts["checksums"]}
    verify_export(folder / "packed")
    if (folder / "report.json").exists():
        from maskllm.report.run import RunReport

        report = RunReport.load((folder / "report.json").fetch().parent)
        facts |= {key: getattr(report, key) for key in ("recipe", "steps", "tokens", "perplexity")}
    if checkpoints := [x.name for x in (folder / "checkpoints").children() if not x.name.startswith(".")]:
        facts["checkpoints"] = checkpoints
    return Description(facts, layers)


def _compare(first: str, second: str, model: Any) -> Description:
    a, b = load_mask(first, model), load_mask(second, model)
    shares, group = difference(a, b), compared_group(a, b)
    sizes = {name: entry.size for name, entry in (a.entries | b.entries).items()}
    facts = {
        "kind": "difference",
        "a": f"{first} ({a.pattern or 'unstructured'}, {a.method})",
        "b": f"{second} ({b.pattern or 'unstructured'}, {b.method})",
        "compared": f"groups of {group}" if group > 1 else "single weights",
        "differ": sum(share * sizes[name] for name, share in shares.items()) / sum(sizes.values()),
    }
    layers = [
        {"name": name, "differ": share, "dense_in": "a" if name not in a else "" if name in b else "b"}
        for name, share in shares.items()
    ]
    return Description(facts, layers)


def _own_model(options: ModelOptions) -> Any:
    return load_unpacked(options) if options.model else None


def _refuse_model(options: InspectOptions, kind: str) -> None:
    if options.model:
        raise UserError(f"--model is for checking a mask, and {options.paths[0]} holds {kind}. Leave it out.")


def _shown(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2%}" if key in ("sparsity", "differ") else f"{value:,.2f}"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_shown(name, item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return (" x " if key == "shape" else ", ").join(map(str, value))
    # A file's own text must not be able to drive the terminal.
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
