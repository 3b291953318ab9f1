/* A round trip through cities. The seed always goes on to the nearest one that it has not seen. */

#include <math.h>
#include <stdio.h>

#define MAX_CITIES 1000

static int count, order[MAX_CITIES];
static double x[MAX_CITIES], y[MAX_CITIES];

static double distance(int a, int b) {
    return hypot(x[a] - x[b], y[a] - y[b]);
}

static void plan(void) {
    for (int i = 0; i < count; i++)
        order[i] = i;
    for (int i = 1; i < count; i++) {
        int here = order[i - 1], nearest = i;
        for (int j = i + 1; j < count; j++)
            if (distance(here, order[j]) < distance(here, order[nearest]))
                nearest = j;
        int next = order[nearest];
        order[nearest] = order[i];
        order[i] = next;
    }
}

int main(void) {
    if (scanf("%d", &count) != 1 || count > MAX_CITIES)
        return 1;
    for (int i = 0; i < count; i++)
        if (scanf("%lf %lf", &x[i], &y[i]) != 2)
            return 1;
    plan();
    for (int i = 0; i < count; i++)
        printf("%d\n", order[i]);
    return 0;
}
