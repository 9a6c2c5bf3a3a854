# Model-written.
negative:
  - The food was bad.
  - The staff were rude.
  - The wait was long.
  - It was expensive.
  - The place was dirty.
positive:
  - The food was delicious.
  - The staff were friendly.
  - The service was fast.
  - The prices were low.
  - The room was pleasant.
