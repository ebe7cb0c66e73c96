"""With trusted_keys set, no code is loaded from any tier unless one of them signed it."""

from pathlib import Path

import pytest
from support.servers import entry, load

import preheat
from preheat.cli import main
from preheat.entry.records import Quarantine, Tuning
from preheat.store import Signer, SigningError, Verifier, open_store
from preheat.store.signing import signature_group, signature_keys
from preheat.store.verify import verify

ONE = [b"program of one"]


@pytest.fixture
def keys(machines, capsys):
    assert [main(["keygen", name]) for name in ("ours", "theirs")] == [0, 0]
    return capsys.readouterr().out


def test_keygen_makes_a_private_pair_and_replaces_none(keys, capsys):
    signer, private = Signer.load("ours"), Path("ours").read_text()
    assert Path("ours").stat().st_mode & 0o777 == 0o600 and private.splitlines()[1] not in keys
    assert Path("ours.pub").read_text().strip() == signer.public_key and signer.public_key in keys
    assert main(["keygen", "ours"]) == 1 and "never replaced" in capsys.readouterr().err
    assert Path("ours").read_text() == private
    signature = signer.sign(b"message")
    assert Verifier(["theirs.pub", signer.public_key]).accepts(b"message", signature)
    assert not Verifier(["ours.pub"]).accepts(b"massage", signature)
    assert not Verifier(["theirs.pub"]).accepts(b"message", signature)
    assert not Verifier(["ours.pub"]).accepts(b"message", signature[:-1])


def test_bad_keys_are_named_and_a_private_one_is_never_shown(keys):
    private = Path("ours").read_text()
    Path("empty").write_text("# nothing\n")
    for given, complaint in {
        "absent": "cannot read",
        "ours": "is a private key",
        private: "is a private key",
        "ed25519:short": "not a public key",
        "empty": "not a public key",
    }.items():
        with pytest.raises(SigningError, match=complaint) as caught:
            Verifier([given])
        assert private.splitlines()[1] not in str(caught.value)
    for given, complaint in {
        "absent": "cannot read",
        "ours.pub": "not an unencrypted",
        private: "name of a file",
    }.items():
        with pytest.raises(SigningError, match=complaint):
            Signer.load(given)


@pytest.mark.parametrize("tier", ["local", "remote"])
@pytest.mark.parametrize("how", ["signed", "unsigned", "by another key", "bad signature", "moved"])
def test_only_what_a_trusted_key_signed_is_loaded(machines, keys, empty_remote, tier, how):
    signing_key = {"unsigned": None, "by another key": "theirs"}.get(how, "ours")
    builder = machines.new(signing_key=signing_key)
    store, key = builder.local, builder.publish("elsewhere" if how == "moved" else "k", *entry("one"))
    if how == "bad signature":
        store.put(signature_keys(store, key)[0], Signer.load("ours").sign_record("entries/k/other")[1])
    if how == "moved":
        [signature], moved = signature_keys(store, key), key.replace("elsewhere", "k")
        store.put(moved, store.get(key))
        store.put(signature.replace(signature_group(key), signature_group(moved)), store.get(signature))
    cache = machines.new(trusted_keys="ours.pub", **{"dir" if tier == "local" else "remote": str(store.folder)})
    assert [load(cache, "k"), load(cache, "k")] == [ONE if how == "signed" else []] * 2
    assert ["not signed by a trusted key" in it for it in machines.warnings] == [True] * (how != "signed")
    assert load(machines.new(dir=cache.local.folder, trusted_keys="ours.pub"), "k") == ONE * (how == "signed")
    assert verify(store).damaged == {} and store.list("entries/k")


def test_data_needs_no_signature_and_a_process_trusts_its_own_work(machines, keys):
    builder = machines.new()
    builder.publish("p", Quarantine(name="f", finding="wrong"), {})
    builder.publish("p", Tuning(files={}), {})
    cache = machines.new(dir=builder.local.folder, trusted_keys="ours.pub")
    assert [len(cache.find(kind, "p").records) for kind in (Quarantine, Tuning)] == [1, 0]
    cache.publish("k", *entry("one"))
    assert load(cache, "k") == ONE


def test_unreadable_trusted_key_loads_nothing(machines, keys):
    builder = machines.new(signing_key="ours")
    builder.publish("k", *entry("one"))
    assert load(machines.new(dir=builder.local.folder, trusted_keys="absent.pub"), "k") == []
    assert len(machines.warnings) == 1 and "absent.pub" in machines.warnings[0]


def test_paths_in_pyproject_are_relative_to_it_and_a_bad_secret_is_not_shown(machines, tmp_path, monkeypatch):
    Path("pyproject.toml").write_text('[tool.preheat]\nremote = "shared"\ntrusted_keys = ["a.pub", "ed25519:a"]')
    Path("below").mkdir()
    monkeypatch.chdir("below")
    preheat.configure()
    wanted = preheat.settings.current()
    assert (wanted.remote, wanted.trusted_keys) == (f"{tmp_path}/shared", (f"{tmp_path}/a.pub", "ed25519:a"))
    with pytest.raises(preheat.SettingsError) as caught:
        preheat.configure(remote="redis://:hunter2\n@host")
    assert "hunter2" not in str(caught.value)


def test_whoever_signs_loads_nothing_unsigned(machines, keys, empty_remote):
    machines.use(empty_remote("directory"))
    machines.new().publish("k", *entry("a stranger's"))
    builder = machines.new(signing_key="ours")
    assert load(builder, "k") == [] and machines.warnings == []
    builder.publish("k", *entry("one"))
    assert load(machines.new(signing_key="ours"), "k") == ONE


def test_push_mends_a_damaged_signature(machines, keys, empty_remote):
    machines.use(variables := empty_remote("directory"))
    builder, remote = machines.new(signing_key="ours"), open_store(variables["PREHEAT_REMOTE"])
    key = builder.publish("k", *entry("one"))
    preheat.flush()
    [signature] = signature_keys(remote, key)
    remote.put(signature, Signer.load("ours").sign_record("entries/k/other")[1])
    assert main(["push"]) == 0
    assert load(machines.new(trusted_keys="ours.pub"), "k") == ONE


def test_relative_key_is_found_after_the_program_changes_folder(machines, keys, monkeypatch):
    builder = machines.new(signing_key="ours")
    builder.publish("k", *entry("one"))
    preheat.configure(signing_key=None, trusted_keys="ours.pub")
    monkeypatch.chdir(builder.local.folder)
    assert load(preheat.host.stores.current(), "k") == ONE
