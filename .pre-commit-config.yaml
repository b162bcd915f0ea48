# The versions are those of requirements-dev.txt. `make lint` also runs mypy and clang-tidy.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: python
        additional_dependencies: [clang-format==23.1.8]
        files: \.(h|cpp|cu|cuh)$
