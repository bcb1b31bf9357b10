"""The texts that are derived from the schema. Run this module to rewrite them."""

import json
from fractions import Fraction
from pathlib import Path

from fal_flower.config.parse import to_toml
from fal_flower.config.schema import Config

ROOT = Path(__file__).parent.parent


def key_table():
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for field in Config.model_fields.values():
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
        if isinstance(field.default, float) and len(default) > 8:
            default = str(Fraction(field.default).limit_denominator(1000))
        rows.append(f"| `{field.alias}` | {default and f'`{default}`'} | {field.description} |")
    return "\n".join(rows) + "\n"


def expected_texts():
    """Each file keeps its own text up to a marker, and the rest is derived."""
    for name, marker, tail in [
        ("pyproject.toml", "[tool.flwr.app.config]\n", to_toml(Config()) + 'out = ""\n'),
        ("docs/config.md", "## Keys\n\n", key_table()),
    ]:
        path = ROOT / name
        yield path, path.read_text(encoding="utf-8").partition(marker)[0] + marker + tail


if __name__ == "__main__":
    for path, text in expected_texts():
        path.write_text(text, encoding="utf-8")
