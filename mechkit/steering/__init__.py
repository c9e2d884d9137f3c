from mechkit.steering.directions import direction
