"""`transformers serve`, and the commands of docs/servers.md."""

import pytest
import torch
import transformers

from genexp.core.errors import GenexpError
from genexp.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.docs import commands_in, save_files
from tests.support.models import evaluated, generation_of, perplexity_of, predictions
from tests.support.servers import served, transformers_server
from tests.support.vision import captioned_images, save_vision_model

pytestmark = pytest.mark.reference

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def url():
    with transformers_server(SMOLLM2) as url:
        yield url


def test_the_pages_commands_give_a_table_and_the_local_models_answers(url, tmp_path, reference_data):
    save_files("docs/servers.md", tmp_path)
    model_file = tmp_path / "my_conf/model/on_server.yaml"
    model_file.write_text(model_file.read_text().replace("http://localhost:8000/v1", url))
    data = [f"path={reference_data}/gsm8k/test.jsonl", "name=null", "split=null", "limit=2"]
    small = [*(f"eval.gsm8k.data.{key}" for key in data), "eval.gsm8k.generate.max_new_tokens=8", "wandb.mode=disabled"]
    for arguments in commands_in("docs/servers.md"):
        command(*arguments, *small, cwd=tmp_path)

    local, remote = (RunFolder(tmp_path / "runs/baselines" / job).samples("gsm8k", 0) for job in "12")
    assert remote == local
    assert all(sample.prediction for sample in local)
    table = (tmp_path / "runs/baselines/summary.md").read_text().replace("\\", "")
    assert all(f"| {name} |" in table for name in ("distilgpt2", "smollm2_instruct", "on_server"))
    assert "2 paired examples" in command("compare", "runs/baselines/1", "runs/baselines/2", cwd=tmp_path)

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    sample = RunFolder(tmp_path / "runs/chat").samples("gsm8k", 0)[1]
    messages = [{"role": "user", "content": sample.prompt.removeprefix("user: ")}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert sample.prediction == tokenizer.decode(written, skip_special_tokens=True)


def test_it_samples_though_the_models_own_config_is_greedy(url):
    evaluator = generation_of(["Once upon"], max_new_tokens=2, do_sample=True, temperature=2, num_return_sequences=3)
    assert len(set(served(url, evaluator, name=SMOLLM2).samples[0]["predictions"])) == 3


def test_likelihoods_dropped_images_and_other_names_are_refused(url, tmp_path):
    for evaluator, name, message in (
        (perplexity_of(["abc"]), SMOLLM2, "needs log-likelihoods"),
        ({"type": "captioning", "data": {"rows": captioned_images(tmp_path, 1)}}, SMOLLM2, "server drops images"),
        (generation_of(["a"]), "SmolLM2-135M-Instruct", f"model.name: .* Did you mean '{SMOLLM2}'"),
    ):
        with pytest.raises(GenexpError, match=message):
            served(url, evaluator, name=name)


def test_a_vision_model_captions_as_it_does_here(tmp_path):
    folder = save_vision_model("llava", tmp_path / "llava")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.chat_template = (
        "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
    )
    processor.save_pretrained(folder)
    data = {"rows": captioned_images(tmp_path, 3), "instruction": "Describe it.", "chat": True}
    evaluator = {"type": "captioning", "data": data, "generate": {"max_new_tokens": 6}}
    local = evaluated(transformers.AutoModelForImageTextToText.from_pretrained(folder), evaluator, processor)
    with transformers_server(folder) as url:
        assert predictions(served(url, evaluator, name=str(folder))) == predictions(local)
    assert len(set(predictions(local))) > 1
