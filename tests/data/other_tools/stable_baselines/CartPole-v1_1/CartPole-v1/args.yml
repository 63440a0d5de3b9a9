!!python/object/apply:collections.OrderedDict
- - - algo
    - a2c
  - - env
    - CartPole-v1
  - - seed
    - 1
