[
  # Nx's own list. `import_deps` can't be used, since a ready Nx is not a Mix dependency.
  locals_without_parens: [
    defn: 2,
    defnp: 2,
    deftransform: :*,
    deftransformp: :*,
    while: 3,
    scenario: 2
  ],
  inputs: [
    "{mix,.formatter}.exs",
    "{config,lib,test}/**/*.{ex,exs}",
    "../{examples,bench}/**/*.{ex,exs}",
    "../tests/cross/**/*.{ex,exs}"
  ]
]
