!!python/object/apply:collections.OrderedDict
- - - n_envs
    - 2
  - - learning_rate
    - 0.001
