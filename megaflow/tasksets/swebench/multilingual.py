"""SWE-bench Multilingual's rows from before swebench 5, whose 300 sets of commands only swebench 4 knows."""

from importlib import import_module

from megaflow.schemas.errors import BadInput, to_install

REPOSITORIES = {
    "ant": "projectlombok/lombok",
    "cargo": "astral-sh/ruff burntsushi/ripgrep nushell/nushell sharkdp/bat tokio-rs/axum tokio-rs/tokio "
    "uutils/coreutils",
    "doctest": "nlohmann/json",
    "googletest": "fmtlib/fmt",
    "gotest": "caddyserver/caddy gin-gonic/gin gohugoio/hugo hashicorp/terraform prometheus/prometheus",
    "gradle_custom": "apache/lucene reactivex/rxjava",
    "immutable_js": "immutable-js/immutable-js",
    "jekyll": "jekyll/jekyll",
    "jest": "babel/babel facebook/docusaurus",
    "jq": "jqlang/jq",
    "karma": "preactjs/preact",
    "maven": "apache/druid google/gson javaparser/javaparser",
    "micropython_test": "micropython/micropython",
    "phpunit": "briannesbitt/carbon laravel/framework php-cs-fixer/php-cs-fixer phpoffice/phpspreadsheet",
    "redis": "redis/redis valkey-io/valkey",
    "rspec_transformed_json": "fastlane/fastlane jordansissel/fpm rubocop/rubocop",
    "ruby_unit": "faker-ruby/faker fluent/fluentd",
    "tap": "axios/axios mrdoob/three.js",
    "vitest": "vuejs/core",
}
READERS = {repo: reader for reader, repos in REPOSITORIES.items() for repo in repos.split()}


def commands(repo: str, version: str) -> tuple[list[str], list[str]]:
    """Those that build, and those that test."""
    try:
        versions = import_module("swebench.harness.constants").MAP_REPO_VERSION_TO_SPECS[repo]
    except (ImportError, AttributeError):
        raise BadInput(
            f"a SWE-bench Multilingual row with no eval_script needs swebench 4: {to_install('swebench')}"
        ) from None
    if version not in versions:
        raise BadInput(f"version: SWE-bench Multilingual has no {version[:40]!r} of {repo}")
    tests = versions[version]["test_cmd"]
    return versions[version].get("build", []), [tests] if isinstance(tests, str) else tests
