"""Detection: images in a folder or a table, with their boxes in a COCO annotations file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from secateurs._errors import SecateursError, summarise
from secateurs._inputs.examples.columns import find_columns
from secateurs._inputs.examples.images import image_encoder
from secateurs._inputs.files import open_table
from secateurs._inputs.files.json_records import read_json
from secateurs._inputs.files.table import Row, Table, listed, name_key, reading
from secateurs._inputs.models.preprocessing import ImageTransform, Preprocessing
from secateurs._inputs.models.signature import Runnable, image_shape
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.task_files.single_examples import SingleExamples
from secateurs._progress import Progress

Boxes = dict[str, list[Any]]  # an image's boxes, their classes, and whether each is a crowd


def open_detection(
    path: Path,
    model: Runnable,
    preprocessing: Preprocessing,
    options: ReadOptions,
    progress: Progress,
) -> SingleExamples:
    """Open images with their boxes. `path` is the images, or a COCO file that lies with them."""
    is_coco = path.suffix.lower() == ".json" and not options.annotations
    file = path if is_coco else options.annotations or _annotations_beside(path)
    table = _listed_images(path) if is_coco else open_table(path)
    unlabelled = replace(options, no_labels=True, label_column=None)
    found = find_columns(table, Preprocessing("image"), [], unlabelled)
    preprocessing = _without_cropping(preprocessing, model)
    image = found.inputs[0]

    def encode(rows: list[Row]) -> Any:
        return image_encoder(preprocessing, table, image)(rows)  # anew, since sizes may differ

    if file is None or options.no_labels:
        hint = "" if options.no_labels else " (give a COCO file with --annotations)"
        progress.say(f"Reading '{path}': images from '{image}', no boxes{hint}")
        return SingleExamples(table, found, preprocessing, encode)
    boxes_of = _read_annotations(file, preprocessing.classes)
    key = table.find("image_id") or image
    for location, (cell,) in table.rows([key]):
        boxes_of(location, cell)  # fails now, and not in the middle of the work
    progress.say(f"Reading '{path}': images from '{image}', boxes from '{file}'")
    return SingleExamples(table, replace(found, label=key), preprocessing, encode, boxes_of)


def _annotations_beside(path: Path) -> Path | None:
    """Look where COCO itself and the usual labelling tools put the file."""
    places = (
        path.parent / f"{path.stem}-annotations.json",
        path.parent / "annotations" / f"instances_{path.name}.json",
        path / "_annotations.coco.json",
        path / "annotations.json",
    )
    return next((each for each in places if each.is_file()), None)


def _document(file: Path) -> Any:
    with reading(file):
        document = read_json(file)
    parts = "images", "annotations", "categories"
    if not (isinstance(document, dict) and all(isinstance(document.get(p), list) for p in parts)):
        raise SecateursError(f"'{file}' is not a COCO file, which lists {listed(parts)}.")
    return document


def _listed_images(file: Path) -> Table:
    """The images that a COCO file names, from the first usual folder that has them."""
    try:
        images = [(each["id"], str(each["file_name"])) for each in _document(file)["images"]]
        first = images[0][1]
    except (LookupError, TypeError) as error:
        raise SecateursError(f"'{file}' does not name its images ({summarise(error)}).") from error
    here, split = file.absolute().parent, file.stem.removeprefix("instances_")
    folders = here, here / "images", here / split, here.parent / split, here.parent / "images"
    if (folder := next((each for each in folders if (each / first).is_file()), None)) is None:
        raise SecateursError(
            f"'{first}' is not beside '{file}'. Give the images as --data, and this file as "
            "--annotations."
        )

    def read(columns: Sequence[str]) -> Iterator[Row]:
        for number, name in images:
            cells = {"image": folder / name, "image_id": number}
            yield f"'{folder / name}'", [cells[column] for column in columns]

    return Table(file, ["image", "image_id"], read)


def _read_annotations(file: Path, classes: list[str] | None) -> Callable[[str, Any], Boxes]:
    """Return a function that gives an image's boxes, by the image's id or by its file.

    Boxes are corners as shares of their image, so that resizing leaves them right.
    """
    document = _document(file)
    try:
        images = {str(each["id"]): each for each in document["images"]}
        numbers = _class_numbers(document, classes, file)
        targets = {key: Boxes(boxes=[], labels=[], iscrowd=[]) for key in images}
        for each in document["annotations"]:
            key, (left, top, width, height) = str(each["image_id"]), each["bbox"]
            sides = [images[key]["width"], images[key]["height"]] * 2
            corners = left, top, left + width, top + height
            targets[key]["boxes"].append([n / side for n, side in zip(corners, sides, strict=True)])
            targets[key]["labels"].append(numbers[each["category_id"]])
            targets[key]["iscrowd"].append(each.get("iscrowd", 0))
        ids = {_file_name(each.get("file_name", key)): key for key, each in images.items()}
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise SecateursError(f"'{file}' is not a whole COCO file ({summarise(error)}).") from error

    def boxes_of(location: str, cell: Any) -> Boxes:
        name = _file_name(cell.get("path") if isinstance(cell, dict) else cell)
        if (key := ids.get(name, name)) not in targets:
            raise SecateursError(
                f"{location} is not among the images of '{file}'. They are matched by the "
                "file's name, or by a column 'image_id'."
            )
        return targets[key]

    return boxes_of


def _class_numbers(document: Any, classes: list[str] | None, file: Path) -> dict[int, int]:
    """The model's class for each category's id. Without class names, the ids are the classes."""
    names = {each["id"]: name_key(each["name"]) for each in document["categories"]}
    if not classes:
        return {number: number for number in names}
    known = [*map(name_key, classes)]
    used = {each["category_id"] for each in document["annotations"]}
    if all(known.count(names[number]) == 1 for number in used):
        return {number: known.index(names[number]) for number in used}
    # Models spell a few of COCO's classes in their own way, such as "motorbike" and "sofa".
    for numbers in {n: n for n in names}, {n: place for place, n in enumerate(sorted(names))}:
        agreeing = [known[numbers[n]] == names[n] for n in names if 0 <= numbers[n] < len(known)]
        if len(agreeing) == len(names) and sum(agreeing) >= 0.8 * len(names):
            return numbers
    strange = sorted(names[number] for number in used if known.count(names[number]) != 1)
    raise SecateursError(
        f"The categories {listed(strange)} of '{file}' are not among the model's classes, "
        f"{listed(classes)}. Give the names in the order of the model's outputs with --classes."
    )


def _file_name(path: Any) -> str:
    return "" if isinstance(path, bytes) else PurePosixPath(str(path).replace("\\", "/")).name


def _without_cropping(preprocessing: Preprocessing, model: Runnable) -> Preprocessing:
    """Resize the whole image to the model's size, because a crop would move the boxes."""
    if preprocessing.processor is not None:
        return preprocessing
    transform, (_, height, width) = preprocessing.image or ImageTransform(), image_shape(model)
    size = transform.crop or transform.resize or ([height, width] if height and width else None)
    return replace(
        preprocessing, kind="detection", image=replace(transform, resize=size, crop=None)
    )
