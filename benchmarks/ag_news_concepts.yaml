# Model-written, from the four class names alone.
World:
  - This is about a war or an armed attack.
  - This is about an election or a government.
  - This is about relations between countries.
  - People were killed or injured.
  - This is about crime, courts or the police.
Sports:
  - A team won or lost a game.
  - This is about an athlete or a coach.
  - This is about a championship or the Olympics.
  - This is about football, baseball or basketball.
  - This is about tennis, golf or racing.
Business:
  - A company reported its profits or sales.
  - This is about the stock market.
  - This is about the price of oil.
  - A company is buying another company.
  - This is about jobs or the economy.
Sci/Tech:
  - This is about software or computers.
  - This is about the internet.
  - This is about phones or electronic devices.
  - This is about space.
  - Scientists made a discovery.
