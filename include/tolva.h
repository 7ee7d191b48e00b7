#include "tolva/tolva.h"
