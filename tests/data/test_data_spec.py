"""From rows to examples: templates, selection, few-shot prompts, images and the training cache."""

import base64
import io
import json
import os
import tracemalloc

import pytest
from PIL import Image

from genexp.codecs.kinds import codec_for
from genexp.core.errors import GenexpError
from genexp.data import generated, images
from genexp.data.images import load_image
from genexp.data.loading import iter_examples, with_default_columns
from genexp.data.spec import CAPTION_COLUMNS, DataSpec
from genexp.models.tiny import tiny_model, tiny_tokenizer
from genexp.training import dataset
from tests.support.ranks import on_ranks

ROWS = [{"q": f"q{number}", "a": f"a{number}"} for number in range(20)]


def examples(**spec):
    return list(iter_examples(DataSpec(**spec)))


def prompts(**spec):
    return [example.prompt for example in examples(**{"rows": ROWS, "prompt": "q", "target": "a", **spec})]


def test_templates_can_yield_lists_and_reach_any_column():
    row = {"Two Words": "x", "answers": {"text": ["a", "b"]}, "c1": "yes", "c2": "no"}
    (example,) = examples(
        rows=[row], prompt="{{ row['Two Words'] }}!\n", target="{{ answers.text }}", choices=["c1", "{{c2}}?"]
    )
    assert (example.prompt, example.references, example.choices) == ("x!\n", ("a", "b"), ("yes", "no?"))


def test_data_is_never_a_template():
    text = "{{ 7 * 7 }} {% if %} ${oc.env:HOME}"
    assert prompts(rows=[{"q": text, "a": text}] * 2, prompt="Q: {{q}}", fewshot=1) == [
        f"Q: {text} {text}\n\nQ: {text}"
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ q.__class__.__mro__ }}", "unsafe"),
        ("{{ qq }}", "unknown column 'qq'. Did you mean 'q'"),
        ("{{ q", "not a valid template"),
        ("{{ q }} {{ nothing }}", "a value is null"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(GenexpError, match=message):
        prompts(rows=[{"q": "a", "a": "b", "nothing": None}], prompt=template)


def test_shuffle_is_seeded_and_comes_before_limit():
    assert prompts(limit=3) == ["q0", "q1", "q2"]
    shuffled = prompts(shuffle=True)
    assert sorted(shuffled) == sorted(prompts())
    assert prompts(shuffle=True, limit=5) == shuffled[:5] != prompts(shuffle=True, limit=5, seed=1)


def test_few_shot_rows_are_held_out_or_come_from_their_own_file(tmp_path):
    assert prompts(fewshot=2, prefix="Answer.\n", limit=1) == ["Answer.\nq0 a0\n\nq1 a1\n\nq2"]
    (tmp_path / "shots.csv").write_text("q,a\nx,y\n")
    assert prompts(fewshot={"n": 1, "path": tmp_path / "shots.csv"}, limit=1) == ["x y\n\nq0"]


@pytest.mark.parametrize(("name", "column"), [("dates", "iso"), ("tickets", "text"), ("shapes", "captions")])
def test_generated_splits_share_no_example(name, column):
    splits = [
        [str(row.values[column]) for row in generated.rows(f"generated:{name}", split, seed)]
        for seed, split in enumerate(("train", "validation", "test"))
    ]
    first = [{text.split(",")[0] if name == "shapes" else text for text in split} for split in splits]
    assert len(set.union(*first)) == sum(map(len, splits))


def png(colour="red"):
    stream = io.BytesIO()
    Image.new("RGB", (4, 2), colour).save(stream, "PNG")
    return stream.getvalue()


def captioned(**spec):
    examples = iter_examples(with_default_columns(DataSpec(**spec), CAPTION_COLUMNS))
    return [(load_image(example.image, example.origin).getpixel((0, 0)), example.references) for example in examples]


def test_every_way_to_give_images(tmp_path):
    expected = [((255, 0, 0), ("red", "all red"))]
    for folder in ("annotations", "val2017"):
        (tmp_path / folder).mkdir()
    (tmp_path / "val2017/a.png").write_bytes(png())
    annotations = [{"image_id": 9, "caption": caption} for caption in ("red", "all red")]
    coco = tmp_path / "annotations/captions_val2017.json"
    coco.write_text(json.dumps({"images": [{"id": 9, "file_name": "a.png"}], "annotations": annotations}))
    (tmp_path / "val2017/metadata.jsonl").write_text(json.dumps({"file_name": "a.png", "text": ["red", "all red"]}))
    assert captioned(path=coco) == captioned(path=tmp_path / "val2017") == expected
    uri = "data:image/png;base64," + base64.b64encode(png()).decode()
    for image in (png(), {"bytes": png(), "path": None}, uri, Image.open(io.BytesIO(png())), "a.png"):
        rows = [{"image": image, "captions": ["red", "all red"]}]
        assert captioned(rows=rows, image_root=tmp_path / "val2017") == expected


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("I;16", 25700, "png", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "tiff", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("P", (0, 128, 0), "gif", (0, 128, 0)),
    ],
)
def test_any_image_mode_becomes_rgb(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (4, 4), colour).save(tmp_path / f"a.{suffix}")
    assert load_image(tmp_path / f"a.{suffix}", "row").getpixel((0, 0)) == expected


def test_a_rotated_photograph_is_upright(tmp_path):
    image, exif = Image.new("RGB", (4, 2), "white"), Image.Exif()
    image.putpixel((0, 0), (0, 0, 0))
    exif[0x0112] = 6  # to be turned a quarter clockwise
    image.save(tmp_path / "a.png", exif=exif)
    upright = load_image(tmp_path / "a.png", "row")
    assert (upright.size, upright.getpixel((1, 0))) == ((2, 4), (0, 0, 0))


def test_an_image_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 7)
    (tmp_path / "a.png").write_bytes(png())
    with pytest.raises(GenexpError, match="row 3: .*over the limit"):
        load_image(tmp_path / "a.png", "row 3")


def prepared(path):
    return dataset.prepare_dataset(DataSpec(path=path), codec_for(tiny_model(), tiny_tokenizer())).rows


def test_an_edited_file_is_never_served_from_the_cache(tmp_path):
    path = tmp_path / "a.txt"
    for text in ("before", "BEFORE"):
        path.write_text(text)
        os.utime(path, (0, 0))
        assert tiny_tokenizer().decode(prepared(path)[0]["ids"][:-1]) == text


def test_ranks_prepare_the_data_once(tmp_path):
    (tmp_path / "a.txt").write_text("some text\n" * 100)

    def work():
        write, calls = dataset._write, []
        dataset._write = lambda *args: calls.append(write(*args))
        return len(prepared(tmp_path / "a.txt")), len(calls)

    assert sorted(on_ranks(3, work)) == [(4, 0), (4, 0), (4, 1)]


@pytest.mark.reference
@pytest.mark.slow
def test_ten_times_the_training_data_takes_no_more_memory(tmp_path):
    import pyarrow

    peaks = []
    for lines in (1200, 12000):
        (tmp_path / "a.txt").write_text(("x" * 255 + "\n") * lines)
        tracemalloc.start()
        rows = prepared(tmp_path / "a.txt")
        peaks.append(tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes())
        tracemalloc.stop()
        assert len(rows) == lines
    assert peaks[1] < 1.5 * peaks[0]
