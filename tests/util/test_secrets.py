import sys
import time
from pathlib import Path

import pytest

import expcore
from expcore import Run
from expcore.util.secrets import (
    HIDDEN,
    contains_hidden,
    contains_secret,
    redact,
    redact_command,
    redact_settings,
)
from tests.harness import Workspace

# The values are made up, and joined here so that no scanner takes this file for a leak.
HEX = "3f9a" * 10
MIXED = "aB3dE7fg" * 4
SHORT = "made1up2value345"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("wandb-key", SHORT),
        ("wandb_token", HEX),
        ("openai_key", f"sk-{SHORT}"),
        ("neptune-token", f"{MIXED}=="),
        ("bearer_token", "letters"),
        ("db_pass", "hunter"),
        ("key", HEX),
        ("someServiceKey", MIXED),
        ("tracker_token", "123e4567-e89b-12d3-a456-426614174000"),
        ("anything", f"hf_{MIXED}"),
        ("anything", f"sk-proj-{MIXED}"),
        ("anything", "AKIA" + "A1B2" * 4),
    ],
)
def test_secrets_are_hidden_in_settings_and_commands(name, value):
    assert redact_settings({"a": {name: [value]}}) == {"a": {name: [HIDDEN]}}
    assert value not in redact_command(["run", f"--{name}", value, f"--{name}={value}", f"a.{name}={value}"])


def test_a_section_can_name_the_service():
    settings = {"wandb": {"key": SHORT, "project": SHORT[:-1]}, "db": {"pass": "hunter"}}
    assert redact_settings(settings) == {
        "wandb": {"key": HIDDEN, "project": SHORT[:-1]},
        "db": {"pass": HIDDEN},
    }


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("image_key", "pixels"),
        ("image_key", "observation.images.wrist_camera_0"),
        ("sort_key", "date"),
        ("first_stage_key", "jpg"),
        ("feature_key", "resnet50layer4featurespooled"),
        ("weights_key", "IMAGENET1K_SWAG_E2E_V1"),
        ("hf_key", "meta-llama/Llama-2-7b-chat-hf"),
        ("db_key", "images"),
        ("s3_key", f"shards/{HEX}.tar"),
        ("cache_key", HEX),
        ("revision", HEX),
        ("pad_token", "<pad>"),
        ("mask_token", "<|reserved_special_token_250|>"),
        ("eos.token", "<|endoftext|>"),
        ("num_pass", "two"),
        ("filter", "low_pass"),
        ("name", "sk-learn-baseline-with-100-trees"),
        ("prompt", "The key: answer in 20 words."),
    ],
)
def test_ordinary_settings_stay(name, value):
    section, _, last = name.rpartition(".")
    for settings in ({name: value}, {section: {last: value}}):
        assert redact_settings(settings) == settings
    assert HIDDEN not in redact_command(["run", f"--{name}", value, f"{name}={value}"])
    assert not contains_secret(f"{name} = {value!r}")


@pytest.mark.parametrize(
    "line",
    [
        f'OPENAI_KEY = "sk-{SHORT}"',
        f'wandb.login(key="{HEX}")',
        f'os.environ["WANDB_API_KEY"] = "{SHORT}"',
        f'os.environ.setdefault("COMET_KEY", "{SHORT}")',
        f'parser.add_argument("--wandb-key", default="{SHORT}")',
        f'wandb_key: str = "{SHORT}"',
        f'{{"username":"me","key":"{HEX}"}}',
        f"python train.py --wandb-key {SHORT}",
        f"wandb login {HEX}",
        f"curl -H 'Authorization: Bearer {SHORT}'",
        f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{MIXED}\n{MIXED}\n",
    ],
)
def test_a_key_is_found_in_source_and_hidden_in_messages(line):
    assert contains_secret(line)
    assert not any(value in redact(line) for value in (SHORT, HEX, MIXED))


def test_a_quoted_password_keeps_a_source_file_out():
    assert contains_secret('connect(user="me", password="hunter2!")')
    assert not contains_secret('connect(user="me", password=os.environ["DB_PASSWORD"])')


def test_ordinary_source_files_hold_no_secret():
    assert not contains_secret("wandb_key = read_key_from_v2_store()")
    sources = Path(expcore.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if contains_secret(path.read_text("utf-8"))] == []


@pytest.mark.parametrize("unit", ["a", "a-", "key=", "sk-", "eyJ-", "a=1/"])
def test_a_long_line_takes_little_time(unit):
    start = time.process_time()
    contains_secret(unit * 50_000)
    assert time.process_time() - start < 2


def test_contains_hidden_sees_whole_and_partial_values():
    stored = redact_settings({"api_key": "a", "url": "s3://me:pw@bucket", "glob": "**/*.png", "size": 3})
    assert [key for key, value in stored.items() if contains_hidden(value)] == ["api_key", "url"]


def test_a_script_leaks_nothing_from_its_options_or_new_files(tmp_path, monkeypatch):
    space = Workspace(tmp_path / "repo")
    space.write("model.py", "image_key = 'pixels'\n")
    space.write("keys.py", f"wandb.login(key='{HEX}')\n")
    space.write(".envrc", "export A=hunter2\n")
    space.write("kaggle.json", '{"key": "hunter2"}')
    space.git("init", "-q")
    space.git("add", ".envrc", "kaggle.json")
    monkeypatch.chdir(space.root)
    for name in ("argv", "orig_argv"):
        monkeypatch.setattr(sys, name, ["train.py", "--wandb-key", SHORT])
    with pytest.raises(ValueError, match="refused"), Run("a", config={"login": SHORT}) as run:
        run.log.info("using %s", SHORT)
        raise ValueError(f"refused {SHORT}")
    written = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file()).decode()
    assert [each for each in (SHORT, HEX, "hunter2") if each in written] == []
    assert "+image_key = 'pixels'" in written
