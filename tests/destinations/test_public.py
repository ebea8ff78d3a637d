"""The weights of a private or gated source go where others can read only with `--public`."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import modelkiln
from modelkiln.cluster.exchange import exchange_at
from modelkiln.flow.preflight import ExportOptions
from modelkiln.flow.release import sign_and_publish
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.reports.describe import describe
from modelkiln.source.licence import read_terms
from modelkiln.source.locate import find_origin
from modelkiln_serve.model.manifest import SourceRecord, Terms
from tests.support.artifacts import add_artifact
from tests.support.verdicts import Recorder

GATED = SourceRecord(model="acme/base", access="gated")


def opened(remote):
    """A new registry repo or bucket does not tell who can read it; a new Hub repo is private."""
    if remote.kind == "hub":
        remote.backend.add("acme/bot", {}, private=False)
    return remote


def dry_run(models, url):
    entry = modelkiln.publish(models, url, dry_run=True).artifacts[0]
    assert f"Visibility: {entry.plan['visibility']}" in "\n".join(entry.lines)
    return entry.plan["visibility"], entry.plan["needs_public"]


def test_a_place_that_others_may_read_needs_the_flag(remote, models, pulled):
    add_artifact(models, source=GATED)
    url = opened(remote).url
    assert dry_run(models, url) == ("public" if remote.kind == "hub" else "unknown", True)
    with pytest.raises(modelkiln.InputError, match=r"its source is gated.*--public"):
        modelkiln.publish(models, url)
    assert not any(request.uploads_weights for request in remote.proxy.requests)
    modelkiln.publish(models, url, public=True)
    assert dry_run(models, url) == ("unknown" if remote.kind == "s3" else "public", True)
    # The record travels with the artifact, so whoever passes it on is asked too.
    modelkiln.pull(url, pulled)
    with pytest.raises(modelkiln.InputError, match="--public"):
        modelkiln.publish(pulled, url)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (SourceRecord(access="private"), "its source is private"),
        (SourceRecord(access="unknown"), "may be private or gated"),
        (SourceRecord(access="open", adapter_terms=Terms(access="private")), "adapter is private"),
    ],
)
def test_the_refusal_names_the_cause_and_the_address_can_consent(hub, models, source, words):
    add_artifact(models, source=source)
    with pytest.raises(modelkiln.InputError, match=words):
        modelkiln.publish(models, opened(hub).url)
    assert modelkiln.publish(models, f"{hub.url}?public=true").ok


def test_a_private_place_needs_no_flag(hub, s3, folder, models):
    add_artifact(models, source=GATED)
    block = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
    s3.backend.meta.client.put_public_access_block(
        Bucket=s3.backend.name, PublicAccessBlockConfiguration=dict.fromkeys(block, True)
    )
    for place in (hub, s3, folder):
        assert dry_run(models, place.url) == ("private", False)
        assert modelkiln.publish(models, place.url).ok
        assert dry_run(models, place.url) == ("private", False)


def test_an_exports_flag_for_one_place_makes_no_other_public(s3, hub, models):
    report = modelkiln.Report(artifacts=[describe(add_artifact(models, source=GATED))])
    recipe = load_recipe("a/b", Overrides(settings={"publish": [s3.url, hub.url]}))
    sign_and_publish(recipe, report, [], ExportOptions(models, public=True))
    assert len(report.artifacts[0].published) == 2
    assert dry_run(models, hub.url) == ("private", False)


def test_a_clusters_exchange_is_such_a_place(s3, models, monkeypatch, tmp_path):
    from modelkiln.cluster import driver

    def start(place, terms, public=False):
        source = SimpleNamespace(terms=terms)
        plan = SimpleNamespace(
            name="bot", source=source, targets=[], ladders=[], notes=[], id_of=None, output_bytes=0
        )
        monkeypatch.setattr(driver, "planned", lambda recipe, run: nullcontext(plan))
        monkeypatch.setattr(driver, "split_off_unfit_rungs", lambda plan, _: (plan, []))
        cluster = driver.Cluster(exchange_at(place), ExportOptions(models, public=public))
        return cluster.start(load_recipe("a/b"))()

    with pytest.raises(modelkiln.InputError, match=r"--exchange: .*is gated.*--public"):
        start(s3.url, GATED)
    assert start(s3.url, GATED, public=True).ok
    assert start(s3.url, SourceRecord(access="open")).ok
    assert start(str(tmp_path), GATED).ok


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))


@pytest.mark.parametrize(
    ("keys", "access"), [({}, "open"), ({"private": True}, "private"), ({"gated": "auto"}, "gated")]
)
def test_the_hub_is_asked_who_may_have_a_source(hub, hub_cache, monkeypatch, keys, access):
    files = {"config.json": b"{}", "README.md": b"---\nlicense: gemma\n---\n"}
    hub.backend.add("acme/base", files, **{"private": False} | keys)
    terms = read_terms(origin := find_origin("acme/base", None), origin)
    assert (terms.access, terms.adapter_terms.access, terms.license) == (access, access, "gemma")
    snapshot = origin.fetch(["config.json"])[0].parent
    assert find_origin(str(snapshot), None).access == "unknown"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_origin("acme/base", None).access == "unknown"


@pytest.mark.slow
def test_an_export_is_refused_before_its_download(hub, hub_cache, tiny_source, models):
    files = {file.name: file.read_bytes() for file in tiny_source.iterdir() if file.is_file()}
    hub.backend.add("acme/base", files, private=True)
    options = {"quant": "Q8_0", "effort": "fast", "out": models, "publish": opened(hub).url}
    options["settings"] = {"gates.skip": ["tensors", "tokenizer", "quality", "behaviour", "tasks"]}
    with pytest.raises(modelkiln.InputError, match=r"its source is private.*--public"):
        modelkiln.export("acme/base", progress=(progress := Recorder()), **options)
    assert not any("weights" in stage for stage in progress.stages)
    made = modelkiln.export("acme/base", public=True, **options).artifacts[0]
    assert made.published == [hub.url]
    assert json.loads((made.path / "modelkiln.json").read_text())["source"]["access"] == "private"
