"""Taking the paths of local baseline models, and the names of classes, out of results that are published."""

import shlex
from typing import Any


def without_local_names(results: dict[str, Any]) -> dict[str, Any]:
    """Copy `results`, with a description in place of each class and of each baseline that is a folder."""
    models = results.get("baselines", {}).get("models", {})
    local = [name for name in models if models[name]["is_local"]]
    titles = {
        name: "local-parent" if models[name]["is_parent"] else f"local-baseline-{number}"
        for number, name in enumerate(local, start=1)
    } | {name: "local-teacher" for name in local if models[name].get("is_teacher")}

    def cleaned(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {titles.get(name, name) if key == "models" else name: cleaned(value[name], name) for name in value}
        if isinstance(value, list):
            return list(map(cleaned, value))
        for name, title in titles.items() if isinstance(value, str) else ():
            value = title if (key, value) == ("model", name) else value.replace(f"`{name}`", f"`{title}`")
            value = value.replace(f"init_from {shlex.quote(name)},", f"init_from {title},")
        return value

    if "recall" in results:  # A class may be a person's name.
        numbers = {
            name: number for number, name in enumerate(sorted(set().union(*results["recall"].values())), start=1)
        }
        recalls = {
            score: {f"class {numbers[name]}": own[name] for name in own} for score, own in results["recall"].items()
        }
        results = results | {"recall": recalls}
    return cleaned(results)
