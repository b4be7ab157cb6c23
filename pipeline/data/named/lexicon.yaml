# Words in the English names of Chinese dishes. Each entry is `label: other ways to say it`; the label counts too.
# Plurals, hyphens, accents and one-letter slips are handled by lexicon.py.

methods:
  stir-fried: stir fry, stirfry, stirfried, saute, sauteed, sauted, quick fried, dry fried, wok fried, flash fried,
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
  marinated: pickled, picked, salted, preserved, cured, drunken
  tossed: cold dressed

# Kinds of dish that imply a method when the name states none.
implied:
  boiled: soup, congee, porridge, gruel, noodle, wonton, dumpling, hot pot, hotpot, tang yuan, vermicelli
  tossed: salad, cold, mixed
  baked: pie, tart, cake, bread, biscuit, cookie, croissant, toast, pizza
  steamed: bun, shumai, siu mai, baozi, mantou
  pan-fried: omelet, omelette, pancake, potsticker, pot sticker, sizzling
  deep-fried: crispy, crisp, spring roll, sweet and sour
  stewed: pot, curry
  braised: mapo, brown sauce
  grilled: kebab, skewer, shashlik
  stir-fried: griddle, dry pot

ingredients:
  pork: pig, ham, trotter, pettitoes, pork belly, streaky pork, pork chop, lard, char siu
  sparerib: spare rib, rib, pork rib, pork sparerib, pork spare rib, short rib
  bacon:
  sausage:
  beef: steak, sirloin, brisket, ox, oxtail, veal, beef rib, beef steak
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
  shrimp: prawn, mantis shrimp
  crayfish: crawfish
  lobster:
  crab:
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
  rice: glutinous rice, sticky rice
  rice cake: nian gao
  noodle: rice noodle, chow mein, ramen, spaghetti, pasta, udon
  vermicelli: glass noodle, rice vermicelli
  dumpling: wonton, jiaozi, potsticker, pot sticker, shumai, siu mai, tang yuan
  bun: baozi, mantou
  bread: toast
  dough: dough stick, dough twist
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
  tomato:
  cucumber:
  zucchini: courgette, squash
  bitter melon: bitter gourd, balsam pear
  winter melon: wax gourd, white gourd
  loofah: luffa, sponge gourd, towel gourd
  okra:
  cabbage: sauerkraut, kimchi
  bok choy: pak choi, pakchoi, bok choi
  lettuce:
  spinach:
  water spinach: kangkung, water convolvulus
  kale: kai lan, gai lan
  broccoli:
  cauliflower:
  celery:
  asparagus:
  bamboo shoot: bamboo
  bean sprout: sprout, soybean sprout
  bean: green bean, string bean, broad bean, french bean, kidney bean, cowpea, lentil
  soybean: edamame, soya bean
  pea: snow pea
  leek: chive
  garlic sprout: garlic shoot, garlic stem, garlic bolt
  lily bulb: lily
  water chestnut:
  mushroom: oyster mushroom, shiitake, enoki
  fungus: agaric, wood ear, tremella
  seaweed: kelp, laver, nori
  peanut:
  chestnut:
  walnut:
  cashew:
  pear:
  apple:
  banana:
  pineapple:
  papaya:
  mango:
  milk:

# The main ingredient only when the name has no other.
minor:
  pepper: capsicum, bell pepper
  onion:
  vegetable: leafy greens, mustard greens, seasonal greens
  meat:
  cheese:

# Never the main ingredient, even where they contain one's name.
seasonings: oyster sauce, bean sauce, black bean, bean paste, soybean paste, soy sauce, tomato sauce, fish sauce, meat sauce,
  shrimp paste, chicken broth, chicken stock, fish flavor, fish flavored, fish flavour, fish flavoured, fish fragrant,
  egg yolk, rice wine, rice flour, rice powder, black pepper, salt and pepper, chili, chilli, garlic, ginger, scallion,
  green onion, spring onion, coriander, parsley, sesame, cumin, water, oil, salt, sugar, vinegar, sauce, soup, spice,
  scalloped, stuffed, sliced, diced, spiced, mashed, dried, sweet, fresh, stick, paste, green, roll, ball, style, dressing
