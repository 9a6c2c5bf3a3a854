# Model-written. The names of the form "aspect polarity" are those that CEBaB's annotators labelled.
negative:
  - {name: food negative, description: The food was bad.}
  - {name: service negative, description: The service was bad.}
  - {name: ambiance negative, description: The ambiance was unpleasant.}
  - {name: noise negative, description: The restaurant was noisy.}
  - {name: overpriced, description: The meal was overpriced.}
  - {name: will not return, description: The guest will not come back.}
positive:
  - {name: food positive, description: The food was good.}
  - {name: service positive, description: The service was good.}
  - {name: ambiance positive, description: The ambiance was pleasant.}
  - {name: noise positive, description: The restaurant was quiet.}
  - {name: good value, description: The meal was good value.}
  - {name: will return, description: The guest will come back.}
