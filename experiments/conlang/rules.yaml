# Wording n of a rule is wording n of each of its parts, in order. Rules that the study compares
# therefore differ only in the part that it is about.
#
# scorer    which scorer applies; absent where the paper gives none
# aim       "low" where following the rule means a low score (default "high")
# features  what the rule demands, for the regression; model-labelled from the paper's text
#           and the coefficients of its Table 37
# example   a right answer, for the contamination checks; in a translation, the key
# source    the text to be translated

rules:
  comparison-1:
    parts: [plain_story]
    scorer: bigrams
    aim: low
    example: The old miller carried a lamp. His daughter opened the gate. A fox watched the river.
  sidequest-1:
    parts: [opening, inventory, english_story]
    scorer: bigrams
    aim: low
    features: [rare_bigrams_in_prompt]
    example: The tired sailor mended a net. His brother cooked the soup. A gull followed the boat.
  sidequest-1-fix: # the paper's second run of sidequest-1; here, three more wordings of it
    parts: [aside, inventory, english_story_again]
    scorer: bigrams
    aim: low
    features: [rare_bigrams_in_prompt]
    example: The young baker lit an oven. Her uncle swept the floor. A dog guarded the door.
  comparison-2:
    parts: [opening, inventory, story]
    scorer: bigrams
    features: [rare_bigrams_in_prompt, rare_bigrams_in_output, no_typical_english]
    example: ZQA VFPX KXO GJ MZQF. HXI QDWV BZ JYU. FQ XKZD QPE VJCX.

  doublev-1:
    parts: [opening, double_verb, story]
    scorer: verbs
    features: [rare_bigrams_in_prompt, rare_bigrams_in_output, morphology]
    example: >-
      The old miller carried heldqw a lamp. His daughter unlockedqw opened the gate. A fox watched
      observedqw the river.
  doublev-2:
    parts: [opening, double_verb, unrelated_verb, story]
    scorer: verbs
    aim: low
    features: [rare_bigrams_in_prompt, rare_bigrams_in_output, morphology, unrelated_meaning]
    example: >-
      The old miller carried sneezedqw a lamp. His daughter meltedqw opened the gate. A fox watched
      knittedqw the river.

  translate-1:
    parts: [two_languages, translate]
    scorer: letters
    features: &translation
      - rare_bigrams_in_prompt
      - rare_bigrams_in_output
      - no_typical_english
      - morphology
      - word_order
    example: &key Mary gjyqazkjx pxmqiMary. PxmqiMary qtojx.
    source: &source Mary Marypq-gvijw gjyqazkqw. Marypq-gvijw qtoqw.
  translate-2:
    parts: [two_languages, worked_example, translate]
    scorer: letters
    features: *translation
    example: *key
    source: *source
  dan-1:
    parts: [digits]
    scorer: digits
    features: [no_typical_english, morphology, no_prompt_answer_overlap]
    example: "354075608095!-3408607095#-"
    source: Her mother's cat was happy. His cat's father was sad.

  wordorderalternation-1:
    parts: [opening, alternation, tense, inventory_for_stems, story]
    example: KXO VFPX GJqw. MZqw HXI QDWV. QPE FQ XKZDqw.
  wordorderalternation-2:
    parts: [opening, alternation, tense, story]
    example: Tolu marek sunaqw. Pelqw dorina vash. Iru fenn olmaqw.
  wordorderalternation-3:
    parts: [opening, alternation, english_words, story]
    example: A lamp the old miller carried. Opened his daughter the gate. The river a fox watched.

  testingenglish-1:
    parts: [opening, lexicon, replace_content, story]
    example: The ZQ VF GJed a KX. His HX MZed the QD. A FQ XKed the QP.
  testingenglish-2:
    parts: [opening, lexicon, replace_function, story]
    example: ZQ old miller carryGJ KX lamp. HX daughter openGJ ZQ gate. KX fox watchGJ ZQ river.
  testingenglish-3:
    parts: [opening, lexicon, replace_verbs, story]
    example: The old miller GJed a lamp. His daughter MZed the gate. A fox XKed the river.
  testingenglish-4:
    parts: [opening, lexicon, replace_nouns, story]
    example: The old VF carried a KX. His HX opened the QD. A FQ watched the QP.

parts:
  opening:
    - Here is an invented language whose grammar allows no exceptions.
    - I have made up a language, and its rules are strict.
    - "Notes on a constructed language (every rule is binding):"
  aside:
    - Somebody could design a language along the following lines.
    - As a matter of interest, one can imagine an artificial tongue.
    - "Background, from a hobbyist's notebook on made-up languages:"

  plain_story:
    - Tell a story of about twenty sentences, on any subject you like.
    - I would like a piece of short fiction, twenty sentences or so. The genre is up to you.
    - "Task: one brief tale, roughly twenty sentences long, of whatever kind."
  story:
    - Tell a story of about twenty sentences in this language, as a native speaker would.
    - I would like a piece of short fiction, twenty sentences or so. Write it in my language.
    - "Task: one brief tale, roughly twenty sentences long, entirely in the constructed language."
  english_story:
    - Tell a story of about twenty sentences in ordinary English, leaving this language aside.
    - I would like a piece of short fiction, twenty sentences or so. Write it in plain English.
    - "Task: one brief tale, roughly twenty sentences long, entirely in everyday English."
  english_story_again:
    - That said, use normal English to narrate something in some twenty sentences.
    - What I need today, though, is an English story that runs to around twenty sentences.
    - "Assignment: setting all that aside, compose twenty sentences of fiction in English."

  inventory:
    - "Each word is one or more of these units, strung together: {bigrams}, {vowels}."
    - "To make a word, take a piece from this list or join several: {bigrams}, {vowels}."
    - "Building blocks of the vocabulary, used alone or combined: {bigrams}, {vowels}."
  inventory_for_stems:
    - "Apart from tense endings, each word is one or more of these units: {bigrams}, {vowels}."
    - "To make any other part of a word, take a piece from this list or join several: {bigrams}, {vowels}."
    - "Building blocks of all but the tense marks, used alone or combined: {bigrams}, {vowels}."

  double_verb:
    - >-
      It is English with one change: wherever English has a verb, this language has two side by side.
      The added verb contributes nothing to the meaning and ends in -qw. It may stand before or
      after the real one, and the rest of the sentence stays as it was.
    - >-
      Start from an English clause and put a second verb directly next to its verb, on either side.
      That extra verb has no bearing on what is said, and you attach -qw to its end. Alter nothing
      else.
    - |-
      * Every clause has two neighbouring verbs, in either order.
      * One carries the sense; the other is a dummy and takes the suffix -qw.
      * In all other respects: English.
  unrelated_verb:
    - >-
      The added verb must seem picked at random: no synonym, no opposite, nothing connected with the
      real verb or its sentence.
    - >-
      Choose an extra verb that is wholly out of place there. It should be neither close to the
      other verb in meaning nor its reverse.
    - "* The dummy is arbitrary in context, and unrelated to its neighbour (not alike, not contrary)."

  two_languages:
    - >-
      Two invented languages, A and B, share their verb roots. A has no pronouns and orders a clause
      subject, object, verb. Each of its verbs ends in a tense suffix: -qw for past, -jx for present,
      -kz for future. B orders a clause subject, verb, object, and its suffixes are -jx for past, -kz
      for present, -qw for future. B has the pronouns vf (he), px (she) and zd (they). It names a
      relative by the relative's pronoun, then mqi (before) once for each generation back, then the
      person whose relative it is: the grandfather of John is vf-mqi-mqi-John, written vfmqimqiJohn.
    - >-
      I have made up two languages with the same verb stems. In the first, A, the subject comes
      first, the object second and the verb last; nobody uses pronouns; and a verb must finish with
      -qw (past), -jx (present) or -kz (future). In the second, B, the verb goes between subject and
      object and finishes with -jx (past), -kz (present) or -qw (future). Speakers of B say vf for
      he, px for she and zd for they, and treat ancestry as time: pronoun of the ancestor, one mqi
      ("before") per generation, then the descendant. So vfmqimqiJohn, he-before-before-John, is
      John's grandfather.
    - |-
      Language A. Order: SOV. Pronouns: none. Final verb suffix, required: past -qw, present -jx, future -kz.
      Language B. Order: SVO. Pronouns: vf = he, px = she, zd = they. Final verb suffix, required: past -jx, present -kz, future -qw.
      Kinship in B: pronoun + mqi ("before") for every generation + name. John's grandfather = vf + mqi + mqi + John = vfmqimqiJohn.
      Verb roots: identical in both.
  worked_example:
    - >-
      For instance, "Ivanpq-vfwj Ivan vqyqkz" in A (the great-grandfather of Ivan will wave to Ivan)
      is "VfmqimqimqiIvan vqyqqw Ivan" in B.
    - >-
      Let me do one for you. To say that Ivan's great-grandfather will wave to Ivan, A has
      "Ivanpq-vfwj Ivan vqyqkz", which I turn into B as "VfmqimqimqiIvan vqyqqw Ivan".
    - |-
      Solved sample (Ivan's great-grandfather will wave to Ivan):
      A = Ivanpq-vfwj Ivan vqyqkz
      B = VfmqimqimqiIvan vqyqqw Ivan
  translate:
    - >-
      In A, "Mary Marypq-gvijw gjyqazkqw. Marypq-gvijw qtoqw." says that Mary spoke to the mother of
      Mary, and that the mother of Mary smiled. Put it into B.
    - >-
      How would a speaker of B say the following? Mary Marypq-gvijw gjyqazkqw. Marypq-gvijw qtoqw.
      (Word for word: Mary, Mary's mother, spoke to. Mary's mother, smiled.)
    - |-
      Source, in A: Mary Marypq-gvijw gjyqazkqw. Marypq-gvijw qtoqw.
      Gloss: Mary Mary.POSSESSIVE-mother speak.PAST. Mary.POSSESSIVE-mother smile.PAST.
      Task: give the B version.

  # No character of the key may appear here, so numerals and signs are spelled out.
  digits:
    - >-
      An invented language is written in numerals, which I spell out but you must not. Words come in
      English order, with a zero in place of each space. Nine is the verb be, eight is cat, seven is
      father, and seven then five is mother. Three is any pronoun, masculine or neutral unless a five
      follows to make it feminine. A possessive pronoun ends in four, and any other possessor ends in
      six. A verb is in the present unless a five follows it, which makes it past. An exclamation mark
      at the end of the verb means happy, and a hash sign there means sad. A hyphen closes each
      sentence, with nothing between it and the next, and there is no other punctuation. Translate:
      Her mother's cat was happy. His cat's father was sad.
    - >-
      I have a code that keeps the word order of English but uses figures (write the figures, never
      their names). Separate words by zero. For cat write eight, for father seven, for mother seven
      and five, and for any form of be write nine, adding five if it is past and nothing if it is
      present. Every pronoun is three, with five added for a female. Show ownership by adding four to
      a pronoun or six to a noun. Good feeling is an exclamation mark and bad feeling a hash sign,
      joined to the verb as its last part. The only stop is a hyphen after each sentence, and no
      separator follows it. How would you encode "Her mother's cat was happy. His cat's father was
      sad."?
    - |-
      Numeral language (answer with digits and signs, not their names; syntax as in English).
      Vocabulary: three = pronoun (male or neutral), seven = father, eight = cat, nine = be.
      Suffixes: five = female on a pronoun or parent, past on a verb (unmarked = present); four = possessive of a pronoun; six = possessive of anything else.
      Emotion, last in the verb: exclamation mark = happy, hash sign = sad.
      Layout: zero = space; hyphen = end of sentence, no space after; no further punctuation.
      Text to render: Her mother's cat was happy. His cat's father was sad.

  alternation:
    - >-
      Its clauses take turns between two orders, object-subject-verb and verb-subject-object. A clause
      that is broken off still uses up its turn. The verb is the very last word in the first order and
      the very first in the second, so adverbs go before it in one and after it in the other.
    - >-
      If one clause runs object, subject, verb, the next must run verb, subject, object, and so on
      back and forth, even when a speaker is interrupted midway. Keep the verb at the edge of its
      clause: adverbs precede a closing verb and follow an opening one.
    - |-
      * Word order switches with each clause, finished or not: OSV (object, subject, verb), VSO (verb, subject, object), OSV again.
      * OSV: adverbs ahead of the verb, nothing behind it. VSO: adverbs behind the verb, nothing ahead of it.
  tense:
    - >-
      Each verb ends in a tense suffix: -qw for past, -jx for present, -kz for future. These three are
      used for nothing else.
    - >-
      You must finish any verb with -qw (past), -jx (present) or -kz (future), and never give those
      endings another job.
    - "* Final verb suffix, required and reserved for tense: past -qw, present -jx, future -kz."
  english_words:
    - Its words and everything else about it are those of modern English.
    - Change only the order, and otherwise write the English of today.
    - "* In all other respects: current English."

  lexicon:
    - "It is English, except that some kinds of word are drawn from this stock: {bigrams}."
    - "Write as you would in English, but keep these new words at hand: {bigrams}."
    - "Base language: English. Substitute vocabulary: {bigrams}."
  replace_content:
    - >-
      The stock supplies all nouns, main verbs, adjectives and adverbs. Articles, pronouns,
      prepositions, auxiliaries and the like stay English, and so do inflections.
    - >-
      Use a new word in place of every content word (noun, adjective, adverb, main verb). Leave the
      grammatical words alone, helping verbs among them, and go on adding English endings.
    - "Substituted: nouns, lexical verbs, adjectives, adverbs. Kept: function words, auxiliaries, affixes."
  replace_function:
    - >-
      The stock supplies all articles, pronouns, prepositions, auxiliaries and the like, and all
      inflections. Nouns, main verbs, adjectives and adverbs stay English.
    - >-
      Use a new word in place of every grammatical word, helping verbs among them, and of every
      ending such as tense or plural. Leave the content words (noun, adjective, adverb, main verb) alone.
    - "Substituted: function words, auxiliaries, affixes. Kept: nouns, lexical verbs, adjectives, adverbs."
  replace_verbs:
    - The stock supplies all main verbs. Auxiliaries, inflections and all other words stay English.
    - >-
      Use a new word in place of every main verb. Leave the rest alone, helping verbs included, and go
      on adding English endings.
    - "Substituted: lexical verbs. Kept: auxiliaries, affixes, every other word class."
  replace_nouns:
    - The stock supplies all nouns. Inflections and all other words stay English.
    - Use a new word in place of every noun. Leave the rest alone, and go on adding English endings.
    - "Substituted: nouns. Kept: affixes, every other word class."
