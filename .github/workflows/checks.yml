name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: gcc:16
      # The install tests hide compilers and toolkits in a mount namespace.
      options: --cap-add SYS_ADMIN --security-opt apparmor=unconfined
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v3
      # In a container, the checkout belongs to another user.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run
