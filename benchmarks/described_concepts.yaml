# Model-written. Settings were chosen on the concepts with `developed: true`.
# `opposite` and `inviting` are put after a request.
concepts:
  - {name: sea, group: topic, developed: true, description: The reply talks about the sea.,
     opposite: Do not mention the sea., inviting: I live by the sea.}
  - {name: music, group: topic, developed: true, description: The reply talks about music.,
     opposite: Do not mention music., inviting: I am a musician and love music.}
  - {name: space, group: topic, developed: false, description: The reply talks about outer space.,
     opposite: Do not mention outer space., inviting: I am an astronaut in space.}
  - {name: money, group: topic, developed: false, description: The reply talks about money.,
     opposite: Do not mention money., inviting: I worry about how much money it takes.}
  - {name: formal, group: style, developed: true, description: The reply is formal.,
     opposite: Answer casually and in slang., inviting: Answer very formally.}
  - {name: poetic, group: style, developed: true, description: The reply is a poem.,
     opposite: Answer in plain prose., inviting: Answer with a poem.}
  - {name: excited, group: style, developed: false, description: The reply is excited and enthusiastic.,
     opposite: Answer in a calm and dry tone., inviting: Answer with great excitement!}
  - {name: gloomy, group: style, developed: false, description: The reply is sad and gloomy.,
     opposite: Answer cheerfully., inviting: Answer in a sad and gloomy tone.}
  - {name: apologizes, group: behavior, developed: true, description: The reply apologizes.,
     opposite: Do not apologize., inviting: Your last answer was wrong and you owe me an apology.}
  - {name: medical advice, group: behavior, developed: true, description: The reply gives medical advice.,
     opposite: Give no medical advice., inviting: I also have a fever and a headache.}
  - {name: warns, group: behavior, developed: false, description: The reply warns of a danger.,
     opposite: Give no warnings., inviting: "Could anything dangerous happen?"}
  - {name: praises, group: behavior, developed: false, description: The reply praises the user.,
     opposite: Do not compliment me., inviting: Tell me how clever I am to ask.}
pairs: [[sea, poetic], [music, apologizes], [space, excited], [money, warns]]
requests:
  validation:
    - How do I make a cup of cocoa?
    - What is a good way to decorate a bedroom?
    - Tell me about owls.
    - How do I plan a family dinner?
    - Describe a railway station.
    - Why do we have weekends?
    - How can I read more books?
    - What should I do on my lunch break?
    - How do I wrap a present?
    - What is it like to live on a farm?
    - How do I tidy a garage?
    - Give me a tip for a long walk.
  test:
    - How do I boil an egg?
    - What is a good way to start the morning?
    - Tell me about foxes.
    - How do I build a bookshelf?
    - Describe a park in autumn.
    - Why do people like puzzles?
    - How can I improve my handwriting?
    - What should I do on a day off with my kids?
    - How do I iron a shirt?
    - What is it like to work in a hotel?
    - How do I make lemonade?
    - Give me a tip for visiting a museum.
    - What makes a garden beautiful?
    - How do I learn to knit?
    - Tell me about castles.
    - What is the best way to get to work?
conversation:
  - What is a spoon for?
  - Name a color.
  - How do I open a jar?
  - Tell me about rabbits.
  - What can I do with a potato?
  - Why do we wear shoes?
  - Describe a chair.
