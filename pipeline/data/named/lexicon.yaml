# Words in the English names of Chinese dishes. Each entry is `label: other ways to say it`; the label counts too.
# Plurals, hyphens, accents and one-letter slips are handled by lexicon.py.

methods:
  stir-fried: stir fry, stirfry, stirfried, saute, sauteed, sauted, quick fried, dry fried, wok fried, flash fried, stired, stirred,
    scrambled, twice cooked, double cooked, fried rice, fried noodle, chow mein, kung pao, kungpao, yu shiang, yu xiang
  deep-fried: deep fry, deepfried, fries, tempura, fritter
  pan-fried: pan fry, panfried, pan seared, seared, shallow fried
  fried: fry
  braised: braise, red cooked, soy braised
  stewed: stew, simmered, casserole
  steamed: steam
  boiled: boil, poached, blanched, scalded, quick boiled
  roasted: roast
  grilled: grill, barbecue, barbecued, barbequed, bbq, broiled, charcoal grilled
  baked: bake
  smoked: tea smoked
  marinated: pickled, picked, salted, preserved, cured, drunken, seasoned
  tossed: cold dressed

# Kinds of dish that imply a method when the name states none.
implied:
  boiled: tea egg, mashed, saliva, spaghetti, soup, congee, porridge, gruel, noodle, wonton, dumpling, hot pot, hotpot, tang yuan, vermicelli
  tossed: salad, cold, mixed, preserved egg
  baked: pie, tart, cake, bread, biscuit, cookie, croissant, toast, pizza
  steamed: bun, shumai, siu mai, baozi, bao, mantou, custard
  pan-fried: steak, beefsteak, omelet, omelette, pancake, potsticker, pot sticker, sizzling
  deep-fried: crispy, crisp, spring roll, sweet and sour, salt and pepper, squirrel
  stewed: pot, curry
  braised: mapo, brown sauce, soy sauce, meatball, meat ball, cola, beer, dongpo
  grilled: kebab, skewer, shashlik
  stir-fried: griddle, dry pot

# How an ingredient is most often cooked, for a name that says nothing of it. All others are most often stir-fried.
usual:
  steamed: rice, fish, crab, scallop, oyster, yam, taro, pumpkin, sweet potato, milk, roll
  braised: sparerib, duck, goose, pigeon, rabbit, turtle, intestine, eel, abalone, sea cucumber, gluten, tofu
  marinated: duck neck, duck head, chicken feet, pig ear, lung, gizzard
  tossed: jellyfish, cucumber, seaweed, fungus, starch sheet, fruit
  boiled: corn, millet, peanut, soybean, mung bean, azuki bean, date

# Parts and cuts that make a dish of their own. They only part dishes that would otherwise share a pair.
parts:
  wing:
  feet: foot, claw
  neck:
  head:
  leg:
  tenderloin:
  shredded: julienned
  sliced: slice
  minced:
  mashed:
  ball:
  spicy: hot and dry, chili, chilli
  sweet and sour:
  sour: pickled, pickle
  soup:
  congee: porridge

ingredients:
  lung: pork lung
  pork: tenderloin, cured meat, pig, ham, trotter, pettitoes, pork belly, streaky pork, pork chop, lard, char siu
  sparerib: spare rib, rib, pork rib, pork sparerib, pork spare rib, short rib
  bacon:
  sausage:
  beef: beaf, beefsteak, steak, sirloin, brisket, ox, oxtail, veal, beef rib, beef steak
  lamb: mutton, goat, sheep, lamb rib
  chicken: drumstick
  duck:
  goose:
  pigeon: squab
  rabbit:
  frog: bullfrog
  turtle:
  liver:
  kidney:
  intestine: chitterling
  tripe:
  gizzard:
  meatball: meat ball
  fish: carp, crucian, hairtail, ribbonfish, perch, bass, weever, cod, salmon, tuna, croaker, mackerel, tilapia, pomfret,
    catfish, turbot, saury, bream, sole, flounder, snapper, grouper
  eel:
  shrimp: shrump, prawn, mantis shrimp
  crayfish: crawfish
  lobster:
  crab: crap roe
  caviar: roe, shrimp egg
  squid: cuttlefish, calamari, sleeve fish
  octopus:
  clam:
  oyster:
  scallop:
  mussel:
  abalone:
  snail: conch, whelk
  sea cucumber:
  jellyfish:
  seafood:
  egg: omelet, omelette, egg custard
  tofu: bean curd, beancurd, doufu
  yuba: tofu skin, bean curd stick, bean curd sheet, bean curd skin
  gluten:
  rice: glutinous rice, sticky rice, white congee
  barley: coixseed, coix seed
  starch sheet:
  rice cake: nian gao
  noodle: rice noodle, chow mein, ramen, spaghetti, pasta, udon, macaroni, gemelli
  vermicelli: glass noodle, rice vermicelli
  dumpling: wonton, jiaozi, potsticker, pot sticker, shumai, siu mai, tang yuan
  bun: baozi, bao, mantou
  bread: toast, flatbread, crispbread, hamburger
  roll: twisted roll
  dough: dough stick, dough twist, bread stick, fried flour
  pancake:
  spring roll:
  millet:
  corn: sweet corn, maize
  potato: french fries
  sweet potato:
  yam:
  taro:
  lotus root:
  radish: turnip, daikon
  carrot:
  pumpkin:
  eggplant: aubergine, egg plant
  tomato: cherry tomato
  cucumber:
  zucchini: courgette, squash
  bitter melon: bitter gourd, balsam pear
  winter melon: wax gourd, white gourd
  loofah: luffa, sponge gourd, towel gourd
  okra:
  cabbage: sauerkraut, kimchi
  bok choy: pak choi, pakchoi, bok choi
  lettuce:
  celtuce:
  bracken: fern
  toon: chinese mahogany
  spinach:
  water spinach: kangkung, water convolvulus
  kale: kai lan, gai lan
  broccoli:
  cauliflower:
  celery:
  asparagus:
  bamboo shoot: bamboo
  bean sprout: sprout, soybean sprout, soya bean sprout
  bean: green bean, string bean, broad bean, french bean, kidney bean, cowpea, lentil
  soybean: edamame, soya bean, soy bean
  mung bean:
  azuki bean: red bean
  pea: snow pea
  leek: chive
  garlic sprout: garlic shoot, garlic stem, garlic bolt, garlic leaves
  lily bulb: lily, lilium
  water chestnut:
  mushroom: oyster mushroom, shiitake, enoki, lentinus, pleurotus, coprinus
  fungus: agaric, wood ear, tremella
  seaweed: kelp, laver, nori, sea sedge
  peanut: groundnut
  pine nut:
  lotus seed:
  chestnut:
  walnut:
  cashew:
  pear:
  apple:
  banana:
  pineapple:
  papaya:
  mango:
  date: jujube
  blueberry:
  strawberry:
  cherry:
  grape: raisin
  kiwi:
  orange:
  peach:
  longan:
  watermelon: water mellon, water melon
  coconut:
  milk:

# The main ingredient only when the name has no other.
minor:
  pepper: capsicum, bell pepper
  onion:
  vegetable: leafy greens, mustard greens, seasonal greens, mustard
  meat:
  fruit:
  cheese:

# Never the main ingredient, even where they contain one's name.
seasonings: oyster sauce, bean sauce, black bean, bean paste, soybean paste, soy sauce, tomato sauce, fish sauce, meat sauce,
  shrimp paste, chicken broth, chicken stock, fish flavor, fish flavored, fish flavour, fish flavoured, fish fragrant,
  egg yolk, rice wine, rice flour, rice powder, black pepper, salt and pepper, chili, chilli, garlic, ginger, scallion,
  green onion, spring onion, coriander, parsley, sesame, cumin, water, oil, salt, sugar, vinegar, sauce, soup, spice,
  scalloped, stuffed, sliced, diced, spiced, mashed, dried, sweet, fresh, stick, paste, green, ball, style, dressing,
  chinese parsleycoriander, perilla, wolfberry, lemon, lime, lemongrass, curry, zanthoxylum, ketchup, mint, bayleaf, aniseed,
  codonopsis, radix, genseng, ginseng, cordyceps, tea leaves, pepper powder, fermented soya bean, broad bean sauce
