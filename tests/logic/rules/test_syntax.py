import json

from foreknow.logic.rules.syntax import RuleSource
from foreknow.serialization.migrations.rules import migrate_rule_source


def test_manifest_round_trip_drops_only_the_directory():
    fields = ({"cities.txt": ("Oslo",)}, "a or b", {"dog": "animal"}, {"kind": ["x", "y"]})
    manifest = RuleSource("a -> b", "data/my.rules", *fields).to_manifest()
    assert json.loads(json.dumps(manifest)) == manifest == migrate_rule_source(manifest)
    assert RuleSource.from_manifest(manifest) == RuleSource("a -> b", "my.rules", *fields)


def test_migration_adds_the_keys_that_early_models_lack():
    old = {"text": "a", "name": "rules", "lists": {}, "scheme": ""}
    assert migrate_rule_source(old) == RuleSource("a").to_manifest()
