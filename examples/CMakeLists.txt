add_subdirectory(cartpole)
