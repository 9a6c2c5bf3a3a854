# Model-written, before any run. Each restaurant concept has three wordings.
restaurants:
  food negative: [The food was bad., The dishes tasted bad., Complains about the food]
  service negative: [The service was bad., The staff treated the guests poorly., Complains about the waiters or the wait]
  ambiance negative: [The ambiance was unpleasant., The atmosphere was unappealing., Criticizes the decor or the mood of the room]
  noise negative: [The restaurant was noisy., It was too loud., Complains about noise]
  price negative: [The meal was overpriced., The prices were too high., Says that it costs too much]
  return negative: [The guest will not come back., The reviewer does not plan to return., Says that they will never go again]
  food positive: [The food was good., The dishes were tasty., Praises the food]
  service positive: [The service was good., The staff looked after the guests well., Praises the waiters]
  ambiance positive: [The ambiance was pleasant., The atmosphere was lovely., Praises the decor or the mood of the room]
  noise positive: [The restaurant was quiet., The noise level was low., Says that it is quiet enough to talk]
  price positive: [The meal was good value., The prices were reasonable., Says that it is worth the money]
  return positive: [The guest will come back., The reviewer plans to return., Says that they will go again]
banking:
  - It is about a card.
  - It is about a transfer.
  - It is about a top-up.
  - It is about a delivery.
  - It is about an account balance.
  - It is about the recipient of a payment.
  - It is about tracking.
  - It involves another country.
  - It asks how long something takes.
  - It asks why.
  - Something has not arrived.
  - Something is pending.
  - Something failed.
  - Something was declined.
  - Something was reverted or canceled.
  - It is urgent.
nonsense:
  - A giraffe is playing chess.
  - The moon is made of copper.
  - The triangle was purple.
  - It is about medieval siege engines.
  - A submarine was painted.
  - The glacier is humming.
  - It mentions a prime number of owls.
  - The saxophone has melted.
