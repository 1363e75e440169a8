"""Every word the reader knows, by kind. A word that is not here can only be the name of a node.

A kind is one character, so that a text becomes a string of kinds (its shape) for patterns to match:

    N number      W name         > arrow       < back arrow   = two-way link   - hyphen    § edges already read
    , comma       : colon        . full stop   / new line     ( ) parentheses  [ ] brackets or braces

The kinds of words follow. Add a harmless word only if no sentence of known words can set a condition with it.
"""

_WORDS = {
    "f": "from",
    "t": "to",
    "b": "between",
    "&": "and",
    "e": """edge edges road roads link links arc arcs connection connections flight flights street streets highway
        highways bridge bridges cable cables track tracks segment segments corridor corridors trail trails""",
    "c": """connects connect connected connecting linked linking joins join joined joining leads lead goes runs
        points adjacent neighbors neighbours neighbor neighbour""",
    "w": """weight weights weighs weighing cost costs costing length lengths distance distances time times takes
        taking latency latencies delay delays duration durations price prices fare fares long away apart wt dist""",
    "u": """km kilometers kilometres kilometer kilometre mi mile miles meters metres minute minutes mins hour hours
        hr hrs ms milliseconds seconds sec days unit units dollar dollars euro euros usd eur""",
    "o": """node vertex city town station point router airport location stop village room server junction
        intersection warehouse depot hub site island""",
    "O": """nodes vertices vertexes cities towns stations routers airports locations villages rooms servers places
        junctions intersections warehouses depots hubs sites islands""",
    "l": "numbered labeled labelled named indexed called",
    "G": "graph network map",
    "s": "shortest cheapest fastest quickest lightest minimum minimal least lowest smallest optimal best",
    "p": "path paths route routes way ways itinerary",
    "g": "go get travel traveling travelling getting going drive driving fly flying trip journey move send walk",
    "S": "source start starting starts origin begin beginning begins",
    "T": "target destination end ending ends goal finish finishing sink reach",
    "K": "top",
    "D": "directed digraph oneway unidirectional",
    "U": "undirected twoway bidirectional symmetric",
    "1": "unweighted",
    "J": "json",
    # Dropped before matching.
    "i": "the an with of is are has have having by at there also direct directly its whose",
    "h": """about above actually adjacency after afterwards algorithm all along am among analyse analyze answer answers
        any appreciate array arrays as ascending assistant associated assume assuming available based be being below
        bfs both brackets brief briefly calculate call calling can car carefully challenge cheers chart city's
        company compute computer computing consider considering consist consisting consists contain containing
        contains context corresponding could country courier csv data defined delivery denote denotes describe
        described describes description determine dict dictionary dijkstra dijkstra's directions display distinct
        do does driver each entries entry every exact exercise exist exists expert express fields figure final
        find finding finds follow following follows for form format formatted function give given gives giving
        good got hello help helpful here here's hey hi home homework how identify imagine in include includes
        including increasing indicate indicates indices info information input instruction instructions integer
        integers into it it's itself just keys kindly know let let's like line lines list listed listing lists
        little look looking loopless made me mean meaning means measured metro much my name names need needed needs
        note number numbers object ok okay on operates order ordered our out output overall packet parentheses
        planning please plain positive possible print problem provide provided puzzle python query question quick
        rail railway ranked region reply report represent represented representing represents required respective
        respectively respond response result resulting results return row rows say sentence separated sequence
        serves set several should show shown shows simple small so solution solve some sort sorted specified state
        structure submit subway sum suppose system table take task tell text thank thanks that that's their them
        then these they this those together total traffic train transit transport transportation triples truck
        tuple tuples us use used uses using valid value values want wants we weighted well what what's whats where
        which will wish wondering work would written yen yen's you you're your yours must friends social another other
        across around area assignment bike bus business campus case class classic colleague commute
        county course currently customer customers cyclist dataset deliver delivering details easy engineer exam
        fine fleet friend game goods great interview job learning local logistics lecture main
        manager math model modeled modelled morning notation office operate operator own package pair pairs
        parcel particular plan planner planned practice project really regional rider robot salesman scenario
        school service ship shipment shipping shop simply stored student studying sure team teacher test textbook
        today tomorrow topology tourist traveler traveller traverse try trying typical university vacation van
        various vehicle walking week weekend working algorithms colon id ids identifiers think theory treat
        treated tool weigh""",
    # Never a name or a part of one, even when it is capitalised or stands where a node could.
    "x": """avoid avoiding avoids via through thru not no never without except excluding exclude closed blocked
        broken removed remove forbidden skip ignore unless if but or only most longest maximum max visit visiting
        pass passing back reverse reversed double doubled twice half plus minus capacity flow second third next
        unavailable down cancelled canceled banned impassable inf infinity null none nan unknown negative""",
}

KINDS = {word: kind for kind, words in _WORDS.items() for word in words.split()}

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
NUMBER_WORDS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen twenty".split())}

#: Spellings of one unit. Weights in different units cannot be added.
UNITS = {
    spelling: spellings.split()[0]
    for spellings in (
        "km kilometers kilometres kilometer kilometre",
        "miles mi mile",
        "metres meters m",
        "minutes minute mins min",
        "hours hour hr hrs h",
        "ms milliseconds",
        "seconds sec s",
        "days day",
        "units unit",
        "dollars dollar usd",
        "euros euro eur",
    )
    for spelling in spellings.split()
}
