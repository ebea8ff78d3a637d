"""The keys of a Hub repo's card, and its licence file, belong to the person who set them."""

import re
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard

from modelkiln.commands.publish import publish
from modelkiln.commands.pull import pull
from modelkiln_serve.model.manifest import SourceRecord, Terms
from tests.support.artifacts import add_artifact, contents
from tests.support.rungs import measured

REPO = "acme/bot"


def text_of(hub):
    return hub.backend.read(REPO, "README.md").decode()


def keys_of(hub):
    return ModelCard(text_of(hub)).data.to_dict()


def publish_under(hub, models, licence, variant="Q4_K_M", **source):
    source = SourceRecord(model=f"acme/{licence}", license=licence, **source)
    files = {"LICENSE": licence.encode()}
    publish(add_artifact(models, variant, seed=licence, source=source, files=files).folder, hub.url)


@pytest.mark.parametrize("has_record", [True, False])
def test_an_edited_key_stays_and_the_others_follow_the_model(hub, models, has_record):
    publish_under(hub, models, "apache-2.0")
    card = text_of(hub).replace("license: apache-2.0", "license: cc-by-nc-4.0  # Ask legal.")
    card = card.replace("tags:", "language: ['no']\ntags:")
    card = card if has_record else re.sub("<!-- Keys that modelkiln set.*", "", card)
    hub.backend.put(REPO, "README.md", card.encode())
    for licence in ("mit", "other"):
        publish_under(hub, models, licence, license_name=f"{licence}-terms")
        keys = keys_of(hub)
        assert (keys["license"], keys["base_model"]) == ("cc-by-nc-4.0", f"acme/{licence}")
        assert "license_name" not in keys and keys["language"] == ["no"]
    assert "# Ask legal." in text_of(hub)


def test_the_shared_card_has_every_variant_and_a_plot_that_follows_them(hub, models, pulled):
    def publish_rung(variant, size, gates):
        made = add_artifact(models, variant, weight_bytes=size * 10**6, gates=gates)
        publish(made.folder, hub.url)
        return made.folder

    own_card = publish_rung("Q4_K_M", 200, measured(0.05, 0.9)) / "README.md"
    assert "![" not in text_of(hub)
    publish_rung("Q8_0", 400, measured(0.001, 1.0))
    assert re.findall(r"(?m)^\| (Q\w+) \| (\d+)", text_of(hub)) == [
        ("Q8_0", "400"),
        ("Q4_K_M", "200"),
    ]
    plot = re.search(r"!\[.*\]\((.*)\)", text_of(hub))[1]
    words = set(ElementTree.fromstring(hub.backend.read(REPO, plot)).itertext())
    assert {"Q8_0", "Q4_K_M"} <= words and "Q8_0" not in own_card.read_text()
    commits = len(hub.backend.repos[REPO].commits)
    publish(models, hub.url)
    pull(hub.url, pulled)
    assert len(hub.backend.repos[REPO].commits) == commits and contents(pulled) == contents(models)
    publish_rung("Q8_0", 400, measured(None, None))
    assert plot not in hub.backend.repos[REPO].files and "![" not in text_of(hub)


def test_a_key_stays_even_if_it_once_agreed_with_ours(hub, models):
    hub.backend.add(REPO, {"README.md": b"---\nlicense: mit\n---\n"})
    for licence in ("mit", "apache-2.0"):
        publish_under(hub, models, licence)
    assert keys_of(hub)["license"] == "mit"


def test_a_checkpoints_own_card_gets_only_tags(hub, models):
    card = b"---\nlibrary_name: transformers\ntags: [ours]\n---\nOur model.\n"
    hub.backend.add(REPO, {"README.md": card, "model.safetensors": b"weights"})
    publish_under(hub, models, "mit")
    keys = keys_of(hub)
    assert {"ours", "gguf"} <= set(keys.pop("tags")) and keys == {"library_name": "transformers"}
    assert "LICENSE" not in hub.backend.repos[REPO].files


def test_every_licence_that_applies_is_named(hub, models):
    publish_under(hub, models, "mit", adapter_terms=Terms(license="cc-by-nc-4.0"))
    publish_under(hub, models, "gemma", "Q8_0")
    keys = keys_of(hub)
    assert (keys["license"], keys["license_name"]) == ("other", "mit-and-cc-by-nc-4.0-and-gemma")
    assert "The adapter's licence, cc-by-nc-4.0," in text_of(hub)


@pytest.mark.parametrize("variant", ["int4", "Q4_K_M"])
def test_the_licence_file_follows_the_model_until_its_owner_edits_it(hub, models, pulled, variant):
    for licence in ("mit", "gemma"):
        publish_under(hub, models, licence, variant)
    assert hub.backend.read(REPO, "LICENSE") == b"gemma" and keys_of(hub)["license"] == "gemma"
    hub.backend.put(REPO, "LICENSE", b"Our own terms")
    publish_under(hub, models, "mit", variant)
    assert hub.backend.read(REPO, "LICENSE") == b"Our own terms"
    pull(hub.url, pulled)
    assert contents(pulled) == contents(models)


def test_a_repo_with_an_irs_licence_only_at_its_root_is_whole(hub, models, pulled):
    publish_under(hub, models, "mit", "int4")
    del hub.backend.repos[REPO].files["modelkiln/int4/LICENSE"]
    pull(hub.url, pulled)
    assert contents(pulled) == contents(models)
    publish_under(hub, models, "gemma", "int4")
    assert hub.backend.read(REPO, "LICENSE") == b"gemma"
