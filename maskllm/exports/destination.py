"""What an export may replace: an earlier one, as long as nothing in it is the user's own work."""

from maskllm.errors import UserError
from maskllm.io.export_manifest import MANIFEST, ExportManifest
from maskllm.io.files import is_working_file
from maskllm.io.storage import Location


def earlier_export(out: Location) -> list[str]:
    """The files of the export in `out`, if any. A folder with anything added or edited is refused."""
    out.require_output(MANIFEST)
    if not (held := out.contents()):
        return []
    manifest = ExportManifest.find(out)
    ours = {MANIFEST, *(manifest.files if manifest else ())}
    # A version 1 manifest lists a folder, and not the files in it.
    added = [x.name for x in held if not any(f"{name}/".startswith(f"{x.name}/") for name in ours)]
    names = [] if added else [name for name in out.all_files() if not is_working_file(name.split("/")[0])]
    added += [name for name in names if not ours & {name, name.split("/")[0]}]
    if added or not manifest:
        raise _would_lose(out, f"also something else ({', '.join(added[:3])})")
    if edited := manifest.changed(out, [name for name in names if name != MANIFEST]):
        raise _would_lose(out, f"later changes to {', '.join(edited[:3])}")
    return names


def require_apart(out: Location, sources: dict[str, str]) -> None:
    """Refuse an export that would take the place of what it is made from. The keys are flags."""

    def real(place: Location) -> str:
        return f"{place.fetch().resolve() if place.is_local else place}/"

    for flag, source in sources.items():
        if source and real(Location(source)).startswith(real(out)) and Location(source).exists():
            raise UserError(f"--out would replace the {flag} that it is made from. Choose another --out.")


def _would_lose(out: Location, what: str) -> UserError:
    return UserError(
        f"{out} holds an earlier export and {what}, which would be lost. Choose a new or empty --out, or "
        "delete that export yourself."
    )
