"""The figures of docs/benchmarks.md. Each part is a function that yields blocks of Markdown; `command` lists them."""
