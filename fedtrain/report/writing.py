"""Puts a report's page and its folder of figures and tables in place, all or not at all."""

import re

from fedtrain.core.csv_text import csv_bytes
from fedtrain.report.page import Report
from fedtrain.storage import staging
from fedtrain.storage.folder import RunFolder
from fedtrain.storage.ownership import LEDGER, OwnFiles, Proof, ledger_of


def write_report(report: Report, folder: RunFolder, page: str) -> None:
    beside = page.removesuffix(".html")
    ledger = f"{beside}/{LEDGER}"
    if folder.is_local:
        staging.clear_abandoned(folder.path())
    files = OwnFiles(folder)
    earlier = files.listed_in(ledger) or _shown_on(files, page)
    strangers = [files.in_the_way(f"{beside}/{name}", earlier.get(name)) for name in report.files]
    files.refuse([*strangers, *map(files.in_the_way, (ledger, page))], "choose another --output")
    contents: dict[str, bytes | None] = {
        f"{beside}/{name}": None
        for name in earlier.keys() - report.files.keys()
        if files.is_ours(f"{beside}/{name}", earlier[name])
    }
    contents |= {f"{beside}/{name}": content for name, content in report.files.items()}
    contents |= {ledger: ledger_of(report.files), page: csv_bytes(report.html)}
    staging.replace_together(folder, contents)


def _shown_on(files: OwnFiles, page: str) -> dict[str, Proof]:
    """Release 0.1.0 kept no ledger, but its page names each figure and table."""
    html = files.folder.read(page).decode(errors="replace") if files.is_ours(page) else ""
    if "Made by fedtrain 0.1." not in html:
        return {}
    kinds = {"figure": ("pdf", "png"), "table": ("csv", "tex")}
    items = re.findall(r'<(figure|table) id="([^"/]+)"', html)
    return {f"{name}.{suffix}": bool for kind, name in items for suffix in kinds[kind]}
