"""The rows within a JSON file that is one object: under a key, column by column, or in COCO's or SQuAD's layout."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data.row import Row, matching_columns, numbered


def rows_of_document(document: Row, path: Path, wanted: Collection[str], whole_file: bool) -> Iterator[Row]:
    """Return the rows within a file's only JSON object, or that object itself if it is a plain row.

    `whole_file` is true for a .json file. Only there may the object be a table that is stored column by column.
    """
    values = document.values
    if isinstance(values.get("annotations"), list) and isinstance(values.get("images"), list):
        return _coco_rows(values["images"], values["annotations"], path)
    if whole_file and (table := _by_columns(values)):
        return numbered(table, str(path), path.parent)
    keys = [key for key, value in values.items() if _holds_objects(value)]
    if len(keys) != 1 or any(matching_columns(name, values) for name in wanted):
        return iter([document])
    items = values[keys[0]]
    if all(_holds_objects(item.get("paragraphs")) for item in items) and "paragraphs" not in wanted:
        return _squad_rows(items, path)
    if keys == ["images"] and all(_holds_objects(item.get("sentences")) and "filename" in item for item in items):
        items = map(_with_karpathy_columns, items)
    return (Row(item, f"{path}, row {number} of {keys[0]!r}", path.parent) for number, item in enumerate(items, 1))


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _by_columns(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of a table in pandas' `split` or default layout, or with a list per column; else []."""
    columns = list(values.values())
    if values.keys() - {"index"} == {"columns", "data"} and all(isinstance(column, list) for column in columns):
        rows = values["data"]
        fits = all(isinstance(row, list) and len(row) == len(values["columns"]) for row in rows)
        return [dict(zip(map(str, values["columns"]), row, strict=True)) for row in rows] if fits else []
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        numbers = columns[0] if columns and all(map(str.isdecimal, columns[0])) else ()
        return [{name: column[number] for name, column in values.items()} for number in numbers]
    are_equal_lists = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if are_equal_lists and not all(map(_holds_objects, columns)):
        return [dict(zip(values, row, strict=True)) for row in zip(*columns, strict=True)]
    return []


def _squad_rows(articles: list[dict[str, Any]], path: Path) -> Iterator[Row]:
    for number, article in enumerate(articles, 1):
        for paragraph in article["paragraphs"]:
            questions = paragraph.get("qas")
            if questions != [] and not _holds_objects(questions):
                raise GenexpError(f"{path}, article {number}: not a SQuAD file: a paragraph has no list `qas`")
            for question in questions:
                values = {"title": article.get("title"), "context": paragraph.get("context"), **question}
                yield Row(values, f"{path}, article {number}, question {question.get('id')}", path.parent)


def _with_karpathy_columns(image: dict[str, Any]) -> dict[str, Any]:
    """Return an image of Karpathy's caption files with the usual `image` and `captions` columns added."""
    captions = [sentence.get("raw") for sentence in image["sentences"]]
    return {"image": str(Path(image.get("filepath", ""), image["filename"])), "captions": captions, **image}


def _coco_rows(images: list[Any], annotations: list[Any], path: Path) -> Iterator[Row]:
    try:
        captions: dict[Any, list[str]] = {image["id"]: [] for image in images}
        for annotation in annotations:
            image_id, caption = annotation["image_id"], annotation["caption"]
            if image_id not in captions:
                raise GenexpError(f"{path}: a caption belongs to image {image_id}, which is not among `images`")
            captions[image_id].append(caption)
    except (KeyError, TypeError) as error:
        raise GenexpError(f"{path}: not a COCO caption file: an entry lacks {error}") from None
    folder = _coco_image_folder(path, str(images[0].get("file_name")) if images else "")
    for image in images:
        values = {**image, "image_id": image["id"], "captions": captions[image["id"]]}
        yield Row(values, f"{path}, image {image['id']}", folder)


def _coco_image_folder(path: Path, first_image: str) -> Path:
    """Return the folder that holds the images. COCO keeps `annotations/captions_val2017.json` beside `val2017/`."""
    split = path.name.split(".")[0].removeprefix("captions_")
    for base in (path.parent, path.parent / ".."):
        for folder in (base, base / split, base / "images", base / "images" / split):
            if (folder / first_image).is_file():
                return folder
    return path.parent
