from minimax_jax.cli import main

main()
