[
  locals_without_parens: [defn: 2, defnp: 2, deftransform: 2, deftransformp: 2],
  inputs: [
    "{mix,.formatter}.exs",
    "{config,lib,test}/**/*.{ex,exs}",
    "../{examples,bench}/**/*.{ex,exs}",
    "../tests/cross/**/*.{ex,exs}"
  ]
]
